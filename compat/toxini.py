"""Keeps the last part of tox.ini in step with the matrix."""

from __future__ import annotations

from compat.matrix import RELEASES
from compat.records import ROOT

PATH = ROOT / "tox.ini"
_MARKER = "# From here on, `python -m compat generate` writes this file from compat/matrix.py.\n"


def render() -> str:
    releases = RELEASES.values()
    settings = {
        "names": [release.tox_name for release in releases],
        "base_python": [
            f"{release.tox_name}: {', '.join(f'python{python}' for python in release.pythons)}" for release in releases
        ],
        "deps": [
            f"{release.tox_name}: {requirement}"
            for release in releases
            for requirement in (f"torch=={release.name}.*", *release.pins)
        ],
    }
    lines = [line for name, values in settings.items() for line in (f"{name} =", *(f"    {v}" for v in values))]
    by_hand = PATH.read_text(encoding="utf-8").partition(_MARKER)[0]
    return by_hand + _MARKER + "\n".join(["[releases]", *lines, ""])


def write() -> None:
    PATH.write_text(render(), encoding="utf-8")
