"""What happens in each Python of a run before its own code does. It imports no library that the script does not."""

from __future__ import annotations

import importlib
import json
import os
import random
import sys
from typing import Any, NamedTuple

from anyshard.patching import Patches

#: The variable of the environment that has the `Settings`.
VARIABLE = "ANYSHARD_VERIFY"
#: No script is likely to choose it.
SEED = 1_870_341_209


class Settings(NamedTuple):
    #: The folder for each process's record.
    records: str
    steps: int
    #: Whether gradients get an error of the size of rounding.
    is_disturbed: bool


def prepare_process() -> None:
    if VARIABLE in os.environ:
        settings = Settings(*json.loads(os.environ[VARIABLE]))
        random.seed(SEED)
        os.register_at_fork(after_in_child=lambda: random.seed(SEED))  # Python has just seeded it by chance
        Patches().after_import("numpy.random", _seed_numpy)
        Patches().after_import("torch", lambda torch: _prepare_torch(torch, settings))


def _seed_numpy(module: Any) -> None:
    module.seed(SEED)
    Patches().set(module.bit_generator, "randbits", random.Random(SEED).getrandbits)  # as `default_rng()` asks


def _prepare_torch(torch: Any, settings: Settings) -> None:
    torch.manual_seed(SEED)
    importlib.import_module("anyshard.verification.scripts.probe").Probe(settings)


def seed_by_rank(rank: int) -> None:
    """Unless the script has seeded torch. Ranks that draw their batches alike would hide a wrong average."""
    torch = sys.modules["torch"]
    if torch.initial_seed() == SEED:
        torch.manual_seed(SEED + 1 + rank)
