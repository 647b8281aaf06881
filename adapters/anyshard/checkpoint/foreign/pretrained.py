"""Weights that are split over several files by name, as transformers does it."""

from __future__ import annotations

import re

from anyshard.checkpoint.contents import StateDict
from anyshard.checkpoint.foreign.rankfiles import MAX_RANKS
from anyshard.checkpoint.foreign.target import Target
from anyshard.checkpoint.foreign.tensorfiles import read_file
from anyshard.checkpoint.manifest import damaged, inside, missing, read_json, reading
from anyshard.checkpoint.storage import Location
from anyshard.errors import ShardingError

INDEX_SUFFIX = ".index.json"
#: A variant's name may come last, as in model.safetensors.index.fp16.json.
INDEX = re.compile(r".*\.index(\.\w+)?\.json", re.IGNORECASE)
# "rank-0-of-2" counts ranks, unless it is padded as parts are.
PART = re.compile(r"(.*(?:(?<!rank)(?<!shard)|(?=-[0-9]{5})))-([0-9]{1,9})-of-([0-9]{1,9})((?:\.\w+)+)", re.IGNORECASE)
#: What transformers, peft and accelerate call the weights. A second model's has a number.
WEIGHTS = re.compile(
    r"(adapter_model|model|pytorch_model)(?:_([0-9]{1,3}))?(?:-[0-9]+-of-[0-9]+)?\.(safetensors|bin)(\.index\.json)?",
    re.IGNORECASE,
)


def index_of(path: Location, target: Target) -> Location | None:
    """The index that `path` is, or that lists it."""
    if INDEX.fullmatch(path.name):
        return path
    indexes = (index for index in target.matching(INDEX) if path.suffix.lower() in index.name.lower())
    return next((index for index in indexes if path.name in _homes(index).values()), None)


def _homes(index: Location) -> dict[str, str]:
    with reading(index):
        return {name: f"{home:s}" for name, home in read_json(index)["weight_map"].items()}


def read_weights(path: Location, target: Target) -> tuple[object, list[Location]]:
    """A file that stands alone, or all the parts that go with an index or with one of them."""
    index, part = index_of(path, target), PART.fullmatch(path.name)
    if index is None and part is None:
        return read_file(path), [path]
    homes = _homes(index) if index else {}
    with reading(index or path):
        listed = [inside(target.folder, name) for name in dict.fromkeys(homes.values())]
        files = listed if index or not part else _numbered(part, target)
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
    return part[1].lower(), int(part[3]), part[4].lower()


def _numbered(part: re.Match[str], target: Target) -> list[Location]:
    found = {int(each[2]): path for path, each in target.matching(PART).items() if set_of(each) == set_of(part)}
    first, count = int(0 not in found), int(part[3])
    if count > MAX_RANKS:
        raise ShardingError(f"{part[0]!r} is numbered past the limit of {MAX_RANKS:,} parts.")
    for number in range(first, first + count):
        if number not in found:
            path = target.folder / f"{part[1]}-{number:0{len(part[2])}}-of-{part[3]}{part[4]}"
            raise ShardingError(f"{missing(path)} It is part {number} of {count}.")
    return [path for _, path in sorted(found.items())]
