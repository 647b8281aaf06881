"""Combinations of installed packages that are known to go wrong."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import importlib.util
import re
from collections.abc import Iterator

import torch

from anyshard.versions.release import NEWEST_KNOWN, OLDEST_KNOWN, TORCH


@dataclasses.dataclass(frozen=True)
class Trap:
    problem: str
    #: What to install so that it goes away.
    requirement: str
    #: False where anyshard's own results are not at risk.
    is_finding: bool = True


def version_of(*distributions: str) -> str | None:
    """Of the first that is installed. Nothing is imported, since that is what fails in a trap."""
    for name in distributions:
        for found in importlib.metadata.distributions(name=name):
            return found.version
    return None


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _spell(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))


def find_traps() -> list[Trap]:
    return [*_in_torch(), *_in_numpy(), *_in_fairscale(), *_in_mmcv(), *_in_transformers()]


def _in_torch() -> Iterator[Trap]:
    if TORCH < OLDEST_KNOWN:
        yield Trap(f"anyshard needs torch {_spell(OLDEST_KNOWN)} or later.", f"torch>={_spell(OLDEST_KNOWN)}")
    if TORCH > NEWEST_KNOWN:
        problem = f"This torch is newer than {_spell(NEWEST_KNOWN)}, the last that anyshard was tested on. It is tried."
        yield Trap(problem, f"torch=={_spell(NEWEST_KNOWN)}.*", is_finding=False)
    if (2, 4) <= TORCH <= (2, 8):
        yield Trap(
            "On torch 2.4 to 2.8, gloo's reduce-scatter sums when it is asked to average, so torch's own FSDP2 gets "
            "wrong gradients on the CPU. anyshard does not use it.",
            "torch>=2.9",
            is_finding=False,
        )
    if (2, 0) <= TORCH <= (2, 1) and importlib.util.find_spec("pkg_resources") is None:
        yield Trap("This torch needs pkg_resources to compile, and setuptools no longer has it.", "setuptools<70")


def _in_numpy() -> Iterator[Trap]:
    numpy = version_of("numpy")
    if numpy and _numbers(numpy) >= (2,) and TORCH < (2, 3):
        yield Trap(f"torch {torch.__version__} is built for NumPy 1, and cannot use numpy {numpy}.", "numpy<2")


def _in_fairscale() -> Iterator[Trap]:
    fairscale = version_of("fairscale")
    if fairscale and _numbers(fairscale) < (0, 4, 13):
        yield Trap(f"The fairscale backend is written for 0.4.13, and this is {fairscale}.", "fairscale>=0.4.13")


def _in_mmcv() -> Iterator[Trap]:
    mmcv = version_of("mmcv-full", "mmcv")
    if not mmcv or _numbers(mmcv) >= (2,):
        return
    if TORCH >= (2, 1):
        yield Trap(
            f"On torch 2.1 and later, mmcv {mmcv} cannot scatter inputs to a GPU, and the forward of its "
            "MMDistributedDataParallel fails. Wrap the model with anyshard's mmcv drop-in, or go back.",
            "torch<2.1",
        )
    if TORCH >= (2, 6):
        yield Trap(
            f"On torch 2.6 and later, mmcv {mmcv} cannot open a checkpoint that has NumPy values or other objects in "
            "its meta. Convert it with `anyshard convert`, or go back.",
            "torch<2.1",
        )


def _in_transformers() -> Iterator[Trap]:
    transformers = version_of("transformers")
    requirements = "\n".join(importlib.metadata.requires("transformers") or ()) if transformers else ""
    oldest = re.search(r"^torch(?![\w-])[^;\n]*>=([\d.]+)", requirements, re.MULTILINE)
    if oldest and _numbers(needed := oldest[1])[:2] > TORCH:
        fitting = "transformers==4.46.3" if TORCH < (2, 2) else "transformers==4.57.6" if TORCH < (2, 6) else None
        problem = f"transformers {transformers} needs torch {needed}, and loads no model without it."
        yield Trap(problem, fitting or f"torch>={needed}")
