"""Weights under the names that transformers and peft give them, and any set of numbered or indexed parts."""

from __future__ import annotations

from anyshard.checkpoint.foreign.pretrained import INDEX, PART, WEIGHTS, index_of, read_weights, set_of
from anyshard.checkpoint.foreign.target import WEIGHTS_SUFFIXES, Saved, Target
from anyshard.checkpoint.foreign.tensorfiles import is_safetensors
from anyshard.checkpoint.storage import Location

ORDER = 60


def read(target: Target) -> Saved | None:
    usual = target.matching(WEIGHTS)
    # accelerate numbers its models from the second on. Without the first, such numbers are a script's steps.
    usual = usual if any(match[2] is None for match in usual.values()) else {}
    # As transformers prefers them.
    preferred = sorted(
        usual, key=lambda p: (int(usual[p][2] or 0), "adapter" in p.name, ".bin" in p.name, "-" in p.name)
    )
    path = target.named or next(iter(preferred), None) or _only_set(target)
    if path is None or not (path in usual or PART.fullmatch(path.name) or index_of(path, target)):
        return None
    tree, files = read_weights(path, target)
    is_folder = len(files) > 1 or any(each.name.endswith("config.json") for each in target.entries)
    kind = "transformers" if is_folder else "safetensors" if is_safetensors(path) else None
    is_alone = path in usual or (not usual and _only_set(target) is not None)
    saved = Saved.of(tree, files, kind, home=target if is_alone else None)
    if path in usual and any(match[2] for match in usual.values()):
        saved.number = int(usual[path][2] or 0)
    return saved


def _only_set(target: Target) -> Location | None:
    indexes, parts = target.matching(INDEX), target.matching(PART)
    sets = {set_of(match): path for path, match in parts.items() if path.suffix.lower() in WEIGHTS_SUFFIXES}
    found = list(indexes or sets.values())
    return found[0] if len(found) == 1 else None
