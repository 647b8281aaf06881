"""Llama's consolidated.00.pth and its siblings. Each has every name, and only the model's shapes tell the cuts."""

from __future__ import annotations

import itertools
import re
from typing import Any

from anyshard.errors import ShardingError, some_of
from anyshard.formats.contents import StoredTensor
from anyshard.formats.equality import same_bits
from anyshard.formats.foreign.assembled import from_boxes
from anyshard.formats.foreign.rankfiles import RankFiles
from anyshard.formats.foreign.sections import split
from anyshard.formats.foreign.target import Saved, Target
from anyshard.formats.foreign.tensorfiles import read_file
from anyshard.formats.hints import Outline
from anyshard.formats.manifest import missing

ORDER = 70
_FILE = re.compile(r"(consolidated\.)([0-9]{1,5})(\.(?:pth?|safetensors))", re.IGNORECASE)
# Megatron's folders. It interleaves fused weights, so their shapes do not settle the join.
_MEGATRON = re.compile(r"mp_rank_[0-9]+(_[0-9]+)*")


def read(target: Target) -> Saved | None:
    if _MEGATRON.fullmatch(target.folder.name) and len(others := target.above.matching(_MEGATRON)) > 1:
        raise ShardingError(
            f"{str(target.folder)!r} is one of the {len(others)} parts of a model-parallel run. Merge them with the "
            "trainer's own tool first."
        )
    if (first := target.pick(_FILE)) is None:
        return None
    matches = target.matching(_FILE)
    like = matches[first]
    found = {int(match[2]): path for path, match in matches.items() if match[3].lower() == like[3].lower()}
    paths = [found.get(n) or first.with_name(f"{like[1]}{n:0{len(like[2])}}{like[3]}") for n in range(max(found) + 2)]
    if gap := next((path for path in paths[:-1] if path not in matches), None):
        raise missing(gap)
    files, outline = RankFiles(tuple(paths[:-1])), target.hints.outline
    trees = list(map(read_file, files.paths))
    saved = Saved.of(trees[0], list(files.paths), "tensor-parallel parts", home=target, writers=len(trees))
    if outline is None and len(trees) == 1:
        saved.notes.append(f"{first.name} is read as the whole model. If it had siblings, only --model shows that.")
    elif outline is None:
        saved.weights_problem = ShardingError(
            f"{str(first)!r} is one of {len(trees)} tensor-parallel parts, and they do not record where each tensor "
            "was cut. Pass --model file.py:factory, which builds the plain model."
        )
    else:
        by_rank = list(map(split, trees))
        weights = by_rank[0].weights
        for rank, other in enumerate(by_rank):
            if odd := weights.keys() ^ other.weights.keys():
                raise files.disagree(rank, f"having {some_of(sorted(odd), 3)}")
        for name, value in weights.items():
            if isinstance(value, StoredTensor):
                weights[name] = _joined(name, [each.weights[name] for each in by_rank], outline, files, paths[-1].name)
        saved.trees, saved.extras = [{"model": weights}], [by_rank[0].extra]
        if by_rank[0].optimizers:
            saved.optimizer_problem = ShardingError(
                f"The optimizer in {str(first)!r} is that of one tensor-parallel part. Pass --weights-only."
            )
    return saved


def _joined(name: str, pieces: list[Any], outline: Outline, files: RankFiles, following: str) -> StoredTensor:
    first: StoredTensor = pieces[0]
    shape = outline.shape_of(name)
    if shape in (None, first.shape):
        other = next((rank for rank, piece in enumerate(pieces) if not same_bits(first, piece)), None)
        if other is not None and name not in outline.buffers:
            raise files.disagree(other, f"{name!r}, which the model {'has uncut' if shape else 'lacks'}")
        return first
    assert shape is not None
    cut = [dimension for dimension, (ours, theirs) in enumerate(zip(first.shape, shape)) if ours != theirs]
    if len(cut) == 1 and all(len(piece.shape) == len(shape) for piece in pieces):
        starts = list(itertools.accumulate((piece.shape[cut[0]] for piece in pieces), initial=0))
        corners = [tuple(start * (dimension == cut[0]) for dimension in range(len(shape))) for start in starts]
        if starts[-1] == shape[cut[0]] and (whole := from_boxes(shape, first.dtype_name, list(zip(corners, pieces)))):
            return whole
    raise ShardingError(
        f"The {len(pieces)} part(s) around {str(files.paths[0])!r} have {name!r} as "
        f"{some_of(piece.shape for piece in pieces)}, which do not make the model's {shape}. Either {following!r} is "
        "missing, or the model is another."
    )
