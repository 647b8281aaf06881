"""The ranks' state dicts side by side, while the readers of each layout work them into whole tensors."""

from __future__ import annotations

from collections.abc import Sequence

from anyshard.formats.contents import StoredTensor
from anyshard.formats.foreign.holders import StoredFlat
from anyshard.formats.foreign.rankfiles import RankFiles
from anyshard.formats.foreign.views import StridedTensor
from anyshard.formats.hints import Outline


class NameTable:
    def __init__(self, rows: dict[str, list[StoredTensor]], files: RankFiles) -> None:
        #: What no reader has taken yet: for each key, every rank's value.
        self.rows = rows
        self.files, self.everyone = files, tuple(range(len(files.paths)))
        self.keys_saved = dict.fromkeys(rows)
        self.tensors: dict[str, StoredTensor] = {}
        self.holders: list[StoredFlat] = []
        #: Keys that need the model, and what it must tell.
        self.unresolved: dict[str, str] = {}
        #: Buffers of which each rank has its own.
        self.drifted: list[str] = []
        self._by_place: dict[object, str] = {}

    def add(self, holder: StoredFlat, pieces: Sequence[StoredTensor]) -> None:
        self.holders.append(holder)
        self.tensors.update(holder.cut(pieces))

    def tie_if_seen(self, key: str, views: Sequence[StoredTensor]) -> bool:
        """Two names of one tensor share their storage in every file."""
        places = tuple(view.place if isinstance(view, StridedTensor) else view for view in views if view.numel)
        first = self._by_place.setdefault(places, key) if places else key
        if first != key and first in self.tensors:
            self.tensors[key] = self.tensors[first]
        return key in self.tensors

    def need_model(self, key: str, shown: StoredTensor, outline: Outline | None, lacking: str) -> None:
        self.tensors[key] = shown
        where = repr(str(self.files.paths[0]))
        self.unresolved[key] = (
            f"{where} does not record {lacking}. Pass --model file.py:factory, which builds the plain model."
            if outline is None
            else f"{where} has {key!r}, which does not fit the model. Either the model was another when it was saved, "
            "or this is only some ranks' pieces and the other files are missing."
        )
