"""What other tools call their files and keys, for reading a checkpoint when there is no model to ask."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")
_OPTIMIZER = {
    *("optim", "optims", "optimizer", "optimizers", "optimiser", "optimisers", "optimize", "optimise", "optimization"),
    *("sgd", "asgd", "adam", "adamw", "adamax", "nadam", "radam"),
}


def has_word(name: str, wanted: Collection[str]) -> bool:
    """Words end at underscores, digits and capitals. Two may be spelled as one, as in NovoGrad."""
    words = [word.lower() for word in _WORD.findall(name)]
    return any(word in wanted for word in (*words, *map("".join, zip(words, words[1:]))))


def names_a_parameter(key: str) -> bool:
    """For a state dict's key, when there is no model to ask."""
    return has_word(key.rpartition(".")[2], ("weight", "bias")) or has_word(key, ("expert", "experts"))


def names_training_state(file_name: str) -> bool:
    return has_word(file_name, {*_OPTIMIZER, "scheduler", "scaler", "rng", "random", "ema"})


def is_random_state(keys: Collection[object]) -> bool:
    """As the Trainer and accelerate save it."""
    return ("python" in keys and "cpu" in keys) or "torch_manual_seed" in keys


def looks_whole(shapes: Sequence[tuple[int, ...]], ranks: int) -> bool:
    """Whether tensors that were cut by rows had no more ranks. One layer's rows are the next one's columns."""
    columns = {shape[1] for shape in shapes if len(shape) > 1 and shape[1] > 1}
    rows = [shape[0] for shape in shapes if shape]
    counts = {column * ranks // row for row in set(rows) if row for column in columns}
    fits = {count: sum(row * count / ranks in columns for row in rows) for count in counts if count >= ranks}
    return fits.get(ranks, 0) == max(fits.values(), default=1) > 0
