"""`anyshard doctor`: what works in this environment, and why the rest does not."""

from __future__ import annotations

import platform
import sys
from typing import Any

import click
import torch

from anyshard import __version__
from anyshard.backends.features import FEATURES, support_of
from anyshard.backends.protocol import Backend
from anyshard.backends.registry import BUILT_IN, find
from anyshard.cli.output import json_option, print_json, print_table, printable
from anyshard.cli.trial import RANKS, try_backend
from anyshard.verification.ranks import choose_device, placement_notes
from anyshard.versions.traps import find_traps, version_of

_PACKAGES = ("torch", "fairscale", "numpy", "safetensors", "transformers", "mmcv", "mmcv-full", "mmengine")


@click.command()
@click.option(
    "--device",
    type=click.Choice(["cpu", "cuda"], case_sensitive=False),
    help="Where to try the backends. By default CUDA, if there are two GPUs. With cuda, one is enough.",
)
@json_option
def command(device: str | None, as_json: bool) -> None:
    """Show what works in this environment, by a real two-rank step on each backend.

    The exit status is 1 if an installed backend fails or a known trap applies.
    """
    report = _examine(device)
    if as_json:
        print_json(report)
    else:
        _show(report)
    sys.exit(0 if report["healthy"] else 1)


def _install(requirement: str) -> str | None:
    return f'pip install "{requirement}"' if requirement else None


def _examine(device: str | None) -> dict[str, Any]:
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    device = choose_device(device, RANKS)
    notes = placement_notes(device, RANKS)
    backends = {name: _try(backend, device) for name, backend in BUILT_IN.items()}
    traps = [
        {"problem": trap.problem, "repair": _install(trap.requirement), "is_finding": trap.is_finding}
        for trap in find_traps()
    ]
    return {
        "versions": {
            "anyshard": __version__,
            "python": platform.python_version(),
            **{name: version for name in _PACKAGES if (version := version_of(name))},
        },
        "devices": {"gpus": gpus, "cuda": torch.version.cuda, "tried": device, "notes": notes},
        "backends": backends,
        "auto": find("auto").name,
        "features": {feature: _declared(feature, backends) for feature in FEATURES},
        "traps": traps,
        "healthy": not any(trap["is_finding"] for trap in traps)
        and not any(result["status"] == "fails" for result in backends.values()),
    }


def _try(backend: type[Backend], device: str) -> dict[str, str | None]:
    missing = backend.why_missing()
    if missing is not None:
        return {"status": "missing", "reason": missing, "repair": _install(backend.requirement)}
    failure = try_backend(backend.name, device)
    return {"status": "fails" if failure else "works", "reason": failure, "repair": None}


def _declared(feature: str, backends: dict[str, Any]) -> dict[str, dict[str, str | None]]:
    supports = {name: support_of(BUILT_IN[name], feature) for name in backends if backends[name]["status"] == "works"}
    return {
        name: {"level": support.level.value, "reason": support.reason or None, "repair": _install(support.requirement)}
        for name, support in supports.items()
    }


def _say(topic: str, text: str, repair: str | None) -> None:
    click.echo(f"  {topic}: {printable(text)}" + (f"\n    To mend it: {repair}" if repair else ""))


def _show(report: dict[str, Any]) -> None:
    devices, features = report["devices"], report["features"]
    build = f"built for CUDA {devices['cuda']}" if devices["cuda"] else "a CPU build"
    click.echo("Versions: " + printable(", ".join(f"{name} {version}" for name, version in report["versions"].items())))
    click.echo(f"GPUs: {', '.join(devices['gpus']) or 'none'} (torch is {build})")
    click.echo(f"\nBackends, by a step on {RANKS} {devices['tried'].upper()} ranks (auto picks {report['auto']}):")
    for name, result in report["backends"].items():
        _say(name, ": ".join(filter(None, (result["status"], result["reason"]))), result["repair"])
    for note in devices["notes"]:
        _say("note", note, None)
    working = [name for name, result in report["backends"].items() if result["status"] == "works"]
    if working:
        click.echo("\nFeatures, as the working backends declare them:")
        rows = ([feature, *(cells[name]["level"] for name in working)] for feature, cells in features.items())
        print_table(["feature", *working], rows)
    gaps: dict[tuple[str, str | None], dict[str, None]] = {}
    for feature, cells in features.items():
        for cell in cells.values():
            if cell["reason"]:
                gaps.setdefault((cell["reason"], cell["repair"]), {})[feature] = None
    for (reason, repair), names in gaps.items():
        _say(", ".join(names), reason, repair)
    click.echo("\nKnown traps:" if report["traps"] else "\nNo known trap applies.")
    for trap in report["traps"]:
        _say("trap" if trap["is_finding"] else "note", trap["problem"], trap["repair"])
