"""Weights under the names that transformers and peft give them, and any set of numbered or indexed parts."""

from __future__ import annotations

from anyshard.formats.foreign.pretrained import PART, WEIGHTS, as_part, index_of, is_index, read_weights, set_of
from anyshard.formats.foreign.target import WEIGHTS_SUFFIXES, Saved, Target
from anyshard.formats.foreign.tensorfiles import is_safetensors
from anyshard.formats.storage import Location

ORDER = 60


def read(target: Target) -> Saved | None:
    usual = {path: int(match[2] or 0) for path, match in target.matching(WEIGHTS).items()}
    # accelerate numbers its models from the second on, without gaps. Other numbers are a script's steps.
    count = min(set(range(len(usual) + 1)) - set(usual.values()))
    usual = {path: number for path, number in usual.items() if number < count}
    preferred = sorted(usual, key=lambda path: (usual[path], _preference(path.name)))
    path = target.named or next(iter(preferred), None) or _only_set(target)
    if path is None or not ((index := index_of(path, target)) or path in usual or as_part(path, target)):
        return None
    tree, files = read_weights(path, target, index)
    is_folder = len(files) > 1 or any(each.name.lower().endswith("config.json") for each in target.entries)
    kind = "transformers" if is_folder else "safetensors" if is_safetensors(path) else None
    is_alone = path in usual or (not usual and _only_set(target) is not None)
    saved = Saved.of(tree, files, kind, home=target if is_alone else None)
    if path in usual:
        saved.number = usual[path]
        saved.models = dict(sorted({usual[each]: each for each in (*reversed(preferred), path)}.items()))
    return saved


def _preference(name: str) -> tuple[bool, ...]:
    """As transformers prefers them."""
    lower = name.lower()
    is_its_own = "adapter" in lower or lower.startswith("pytorch_model") == (".bin" in lower)
    return "adapter" in lower, not is_its_own, ".bin" in lower, "-" in lower, "index" in lower, name != lower


def _only_set(target: Target) -> Location | None:
    parts = {path: match for path, match in target.matching(PART).items() if path.suffix.lower() in WEIGHTS_SUFFIXES}
    sets = {set_of(match): path for path, match in parts.items()}
    found = list(filter(is_index, target.entries)) or [path for path in sets.values() if as_part(path, target)]
    return found[0] if len(found) == 1 else None
