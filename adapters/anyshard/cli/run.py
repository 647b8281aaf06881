"""`anyshard run`: an unedited script, with the drop-ins installed."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import multiprocessing.spawn
import multiprocessing.util
import os
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any

import click

from anyshard.backends import registry
from anyshard.cli.options_file import read_options_file
from anyshard.cli.program import Program
from anyshard.cli.run_report import RunReport
from anyshard.dropin import fairscale
from anyshard.dropin.deferring import defer_moves
from anyshard.dropin.lightning_shared.teardown import keep_shards_in_place
from anyshard.dropin.mmcv.replacing import INSTALLATION as MMCV
from anyshard.dropin.mmcv.series import is_second_series
from anyshard.dropin.mmengine.replacing import INSTALLATION as MMENGINE
from anyshard.dropin.openmmlab.options import split_options
from anyshard.errors import ShardingError
from anyshard.patching import Function, Patches
from anyshard.state import LISTENERS
from anyshard.versions import fsdp2

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--backend", help="fsdp2, fsdp1, fairscale, ddp or auto. It overrides the one in --config.")
@click.option("--config", type=_FILE, help="A JSON or YAML file with options of ShardedModel.")
@click.option(
    "--defer-to-device",
    is_flag=True,
    help="A model that is moved to a GPU stays on the host until it is wrapped or used. Without this flag, only one "
    "that could not fit does.",
)
@click.option("-m", "--module", "is_module", is_flag=True, help="SCRIPT is a module, as for `python -m`.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def command(
    backend: str | None, config: Path | None, defer_to_device: bool, is_module: bool, script: str, args: tuple[str, ...]
) -> None:
    """Run SCRIPT with ARGS, so that it trains a sharded model.

    It may be written for DDP, FSDP1, FSDP2, fairscale, mmcv, mmengine, transformers, TRL, accelerate or Lightning.

    \b
    On several ranks:
      torchrun --nproc_per_node 8 -m anyshard run --backend fsdp2 tools/train.py config.py
    """
    from_file = read_options_file(config, hint=" The script's own config goes after the script.") if config else {}
    options = {**from_file, **({"backend": backend} if backend else {})}
    registry.find(split_options(options)[1].get("backend", "auto").lower())
    program = Program.find(script, is_module)
    if not is_module:  # Python's `__file__` is absolute, and scripts find their project by it
        program = program._replace(name=os.path.abspath(script))
    launcher = program.launcher_arguments(args) if "LOCAL_RANK" in os.environ else []
    marker = Path(multiprocessing.util.get_temp_dir()) / "sharded"  # which goes when this process ends
    report = _install(options, marker, defer_to_device)
    _install_in_spawned_processes(options, marker, defer_to_device)
    flags = {"backend": backend, "config": config and config.resolve()}
    given = [f"--{name}={value}" for name, value in flags.items() if value] + ["--defer-to-device"] * defer_to_device
    _run_relaunches_alike(program, given)
    try:
        program.run([*launcher, *args])
    except ShardingError:  # the user needs to see where in their code it arose
        traceback.print_exc()
        sys.exit(1)
    except SystemExit as exit:
        if exit.code:
            sys.exit(exit.code)  # which tells the other ranks, as a bare SystemExit does not
    report.warn_if_nothing_was_sharded(script)


def _install(options: dict[str, Any], marker: Path, defers: bool) -> RunReport:
    """Those for other packages than torch wait until these are imported."""
    report = RunReport(marker)
    LISTENERS.append(report.note)
    report.watch_first_step()
    for name in "ddp", "fsdp1", *["fsdp2"] * (not fsdp2.why_missing()):
        importlib.import_module(f"anyshard.dropin.{name}").install(**split_options(options)[1])
    install_fairscale = functools.partial(fairscale.install, **split_options(options)[1])
    if importlib.util.find_spec("fairscale"):
        Patches().after_import("fairscale", lambda package: install_fairscale())
    else:
        install_fairscale()
    keep_shards_in_place()
    defer_moves(defers)
    # The script may not be for OpenMMLab, so options that only its wrappers refuse wait until one is built.
    MMENGINE.install(**options)
    if not is_second_series():  # whose code bases use mmengine
        MMCV.install(**options)
    return report


class _InstallsWhenUnpickled:
    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __reduce__(self) -> Any:
        return _install, self._arguments


def _install_in_spawned_processes(*arguments: Any) -> None:
    """A spawned rank or data worker imports the script afresh, right after it has unpickled this data."""
    stock = multiprocessing.spawn.get_preparation_data

    def with_drop_ins(name: str) -> dict[str, Any]:
        return {**stock(name), "anyshard": _InstallsWhenUnpickled(*arguments)}

    Patches().set(multiprocessing.spawn, "get_preparation_data", with_drop_ins)


def _run_relaunches_alike(program: Program, flags: list[str]) -> None:
    """A script may start its other ranks by running itself again, as Lightning does."""

    def start(stock: Function, process: Any, args: Any, *rest: Any, **kwargs: Any) -> None:
        is_python = isinstance(args, (list, tuple)) and len(args) > 1 and args[0] == sys.executable
        if is_python and program.is_run_by(list(args[1:])):
            args = [args[0], "-m", "anyshard", "run", *flags, *args[1:]]
        stock(process, args, *rest, **kwargs)

    Patches().wrap(subprocess.Popen, "__init__", start)
