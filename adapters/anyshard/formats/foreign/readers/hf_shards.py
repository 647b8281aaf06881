"""What torch's `HuggingFaceStorageWriter` leaves if it does not consolidate: each rank's pieces, with their offsets."""

from __future__ import annotations

import re

from anyshard.errors import ShardingError
from anyshard.formats.contents import StateDict
from anyshard.formats.foreign.assembled import Box, from_boxes
from anyshard.formats.foreign.conventions import looks_whole
from anyshard.formats.foreign.target import Saved, Target
from anyshard.formats.foreign.tensorfiles import read_safetensors
from anyshard.formats.hints import Shape
from anyshard.formats.manifest import damaged, reading
from anyshard.formats.storage import Location

ORDER = 55
_FILE = re.compile(r"shard-([0-9]{1,9})-model-([0-9]{1,9})-of-([0-9]{1,9})\.safetensors", re.IGNORECASE)


def read(target: Target) -> Saved | None:
    if (first := target.pick(_FILE)) is None:
        return None
    matches = target.matching(_FILE)
    parts = int(matches[first][3])
    places = {path: (int(m[1]), int(m[2])) for path, m in matches.items() if int(m[3]) == parts}
    ranks = max(rank for rank, _ in places.values())

    def lost(rank: int, part: int, sign: str) -> ShardingError:
        path = target.folder / f"shard-{rank:05}-model-{part:05}-of-{parts:05}.safetensors"
        return ShardingError(f"{str(path)!r} is missing: {sign}. Copy all of the checkpoint's files into one folder.")

    present = {part for _, part in places.values()}
    if absent := next((part for part in range(1, parts + 1) if part not in present), None):
        raise lost(1, absent, f"no rank's file of part {absent} is here")
    pieces, homes = _pieces(places)
    # The last rank that has a file of each part, and those before it that have none.
    last = {part: max(rank for rank, each in places.values() if each == part) for part in present}
    taken = set(places.values())
    gap = {part: next(rank for rank in range(1, last[part] + 2) if (rank, part) not in taken) for part in present}
    weights, outline = StateDict(), target.hints.outline
    for name, boxes in pieces.items():
        with reading(first):
            whole = from_boxes(_extent(boxes), boxes[0][1].dtype_name, boxes)
        if whole is None:
            raise lost(gap[homes[name]], homes[name], f"{name!r} has a gap")
        expected = outline.shape_of(name) if outline else None
        if expected not in (None, whole.shape):
            sign = f"{name!r} has the shape {whole.shape} here, and {expected} in the model, unless that is another"
            raise lost(gap[homes[name]], homes[name], sign)
        weights[name] = whole
    saved = Saved.of(weights, list(places), "Hugging Face shards", home=target, writers=ranks)
    if outline is None or not any(map(outline.shape_of, weights)):
        short = next((part for part in sorted(present) if last[part] < ranks), None)
        _doubt_last_rank(saved, weights, pieces, last[short] if short else ranks, short is not None)
    return saved


def _pieces(places: dict[Location, tuple[int, int]]) -> tuple[dict[str, list[Box]], dict[str, int]]:
    """Each tensor's, and the part that it is in."""
    pieces: dict[str, list[Box]] = {}
    homes = {}
    for path, (_, part) in places.items():
        tensors, offsets = read_safetensors(path)
        for name, tensor in tensors.items():
            if name not in offsets:
                raise damaged(path, f"it does not say where its piece of {name!r} starts")
            pieces.setdefault(name, []).append((offsets[name], tensor))
            homes[name] = part
    return pieces, homes


def _extent(boxes: list[Box]) -> Shape:
    boxes = [box for box in boxes if box[1].numel] or boxes[:1]
    ends = ([offset + size for offset, size in zip(offsets, piece.shape)] for offsets, piece in boxes)
    return tuple(map(max, zip(*ends)))


def _doubt_last_rank(saved: Saved, weights: StateDict, pieces: dict[str, list[Box]], ranks: int, short: bool) -> None:
    """Nothing records the shapes or the rank count. But the rows are dealt as `torch.chunk` does it."""
    rows = {name: max(piece.shape[0] for _, piece in boxes) for name, boxes in pieces.items() if weights[name].shape}
    # Only a last piece is shorter than the others. One more rank would have made those smaller.
    is_proven = any(
        weights[name].shape[0] % size and -(-weights[name].shape[0] // (ranks + 1)) < size
        for name, size in rows.items()
        if size
    )
    if is_proven and not short:
        return
    doubt = f"{str(saved.files[0].parent)!r} does not record whether the files of a rank after number {ranks} are lost."
    if not short and ranks > 1 and looks_whole([tensor.shape for tensor in weights.values()], ranks):
        saved.notes.append(f"{doubt} The tensors' shapes fit each other. To be sure, pass --model.")
    else:
        saved.weights_problem = ShardingError(f"{doubt} Pass --model file.py:factory, which builds the plain model.")
