"""Weights that are split over several files by name, as transformers does it."""

from __future__ import annotations

import re

from anyshard.errors import ShardingError
from anyshard.formats.contents import StateDict
from anyshard.formats.foreign.rankfiles import MAX_RANKS
from anyshard.formats.foreign.target import WEIGHTS_SUFFIXES, Target
from anyshard.formats.foreign.tensorfiles import read_file
from anyshard.formats.manifest import damaged, inside, missing, read_json, reading
from anyshard.formats.storage import Location

INDEX_SUFFIX = ".index.json"
#: A variant's name may come last, as in model.safetensors.index.fp16.json.
INDEX = re.compile(r".*\.index(\.\w+)?\.json", re.IGNORECASE)
# "rank-0-of-2" counts ranks, unless it is padded as parts are. A second download has " (1)" after the numbers.
PART = re.compile(
    r"((?:.*(?:(?<!rank)(?<!shard)|(?=.[0-9]{5}))[-_. ]|.*(?<!rank)(?<!shard)(?<=[a-z]))?)"
    r"([0-9]{1,9})([-_]of[-_])([0-9]{1,9})(\D.*|)",
    re.IGNORECASE,
)
#: What transformers, diffusers, peft and accelerate call the weights. A second model's has a number.
WEIGHTS = re.compile(
    r"(adapter_model|model|(?:diffusion_)?pytorch_model)(?:_([0-9]{1,3}))?(?:-[0-9]+-of-[0-9]+)?"
    r"\.(safetensors|bin)(\.index\.json)?",
    re.IGNORECASE,
)


def is_index(path: Location) -> bool:
    """Data sets and search tools have files of such names too."""
    if not INDEX.fullmatch(path.name) or WEIGHTS.fullmatch(path.name):
        return bool(INDEX.fullmatch(path.name))
    try:
        listed = read_json(path)
    except ShardingError:
        return any(f"{suffix}.index" in path.name.lower() for suffix in WEIGHTS_SUFFIXES)
    return isinstance(listed, dict) and "weight_map" in listed


def index_of(path: Location, target: Target) -> Location | None:
    """The index that `path` is, or that lists it."""
    if is_index(path):
        return path
    for index in target.matching(INDEX):
        try:
            if path.suffix.lower() in index.name.lower() and is_index(index) and path.name in _homes(index).values():
                return index
        except ShardingError as error:
            if PART.fullmatch(path.name):
                raise
            target.notes.append(f"{path.name} is read alone, as its index, if it has one, cannot be read. {error}")
    return None


def as_part(path: Location, target: Target) -> re.Match[str] | None:
    """A name such as `epoch-3-of-10.pt` is that of a whole save. Parts have no tensor's name in common."""
    part = PART.fullmatch(path.name)
    if part is None or (len(part[4]) >= 5 and part[4].startswith("0")):  # as only parts are padded
        return part
    if other := next((each for each in _numbered(part, target).values() if each != path), None):
        ours, theirs = read_file(path), read_file(other)
        return part if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys().isdisjoint(theirs) else None
    is_padded = part[4].startswith("0") and path.suffix.lower() in (".safetensors", ".bin")
    return part if is_padded or WEIGHTS.fullmatch(path.name) else None


def _homes(index: Location) -> dict[str, str]:
    with reading(index):
        return {name: f"{home:s}" for name, home in read_json(index)["weight_map"].items()}


def read_weights(path: Location, target: Target, index: Location | None) -> tuple[object, list[Location]]:
    """A file that stands alone, or all the parts that go with an index or with one of them."""
    part = None if index else as_part(path, target)
    if index is None and part is None:
        return read_file(path), [path]
    homes = _homes(index) if index else {}
    with reading(index or path):
        listed = [inside(target.folder, name) for name in dict.fromkeys(homes.values())]
        files = _all_parts(part, target) if part else listed
    weights = StateDict()
    for file in files:
        tensors = read_file(file)
        with reading(file):
            if repeated := [name for name in tensors if name in weights]:
                raise damaged(file, f"it repeats {repeated[0]!r}, so the files are from different saves")
            weights.update(tensors)
        if isinstance(tensors, StateDict):
            weights.versions.update(tensors.versions)
            weights.metadata.update(tensors.metadata)
    for name, home in homes.items():
        if index and name not in weights:
            raise damaged(target.folder / home, f"it lacks {name!r}, which {index.name} lists")
    return weights, [index, *files] if index else files


def set_of(part: re.Match[str]) -> tuple[str, int, str]:
    return part[1].lower(), int(part[4]), part[5].lower()


def _numbered(part: re.Match[str], target: Target) -> dict[int, Location]:
    return {int(each[2]): path for path, each in target.matching(PART).items() if set_of(each) == set_of(part)}


def _all_parts(part: re.Match[str], target: Target) -> list[Location]:
    found = _numbered(part, target)
    first, count = int(0 not in found), int(part[4])
    if count > MAX_RANKS:
        raise ShardingError(f"{part[0]!r} is numbered past the limit of {MAX_RANKS:,} parts.")
    for number in range(first, first + count):
        if number not in found:
            path = target.folder / f"{part[1]}{number:0{len(part[2])}}{part[3]}{part[4]}{part[5]}"
            raise ShardingError(f"{missing(path)} It is part {number} of {count}, whose names may differ only in that.")
    return [path for _, path in sorted(found.items())]
