"""Tensors that transformers 5 merges or splits while it loads, such as those of experts. They are made when read."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

import torch

from anyshard.formats.contents import StoredTensor
from anyshard.formats.dtypes import name_of
from anyshard.formats.memory import memory_of


class ConverterInput(NamedTuple):
    key: str
    #: Which of the converter's patterns it matches.
    pattern: str
    stored: StoredTensor


class Conversion:
    """One use of a converter. `target` is the name of its first result."""

    def __init__(self, model: Any, converter: Any, target: str) -> None:
        self._model, self._converter, self._target = model, converter, target
        self.sources: list[ConverterInput] = []

    def results(self) -> dict[str, StoredTensor]:
        blanks = self.run(self.sources, lambda each: torch.empty(each.shape, dtype=each.dtype, device="meta"))
        return {name: _Converted(self, name, blank) for name, blank in blanks.items()}

    def run(
        self, sources: Sequence[ConverterInput], read: Callable[[StoredTensor], torch.Tensor], model: Any = None
    ) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self._converter)
        for source in sources:
            converter.add_tensor(self._target, source.key, source.pattern, read(source.stored))
        results = converter.convert(self._target, model=model or self._model, config=self._model.config)
        results = results[0] if isinstance(results, tuple) else results  # early releases add their errors
        return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}

    def keeps_rows_apart(self) -> bool:
        """Whether row `i` of the result comes from the `i`th source of each pattern alone, as an expert's does."""
        from transformers import core_model_loading as loading

        first, *rest = self._converter.operations
        is_stack = type(first) is loading.MergeModulelist and first.dim == 0
        return is_stack and all(type(each) is loading.Concatenate and each.dim > 0 for each in rest)

    def sources_of_rows(self, rows: slice) -> list[ConverterInput]:
        patterns = dict.fromkeys(source.pattern for source in self.sources)
        return [each for pattern in patterns for each in [s for s in self.sources if s.pattern == pattern][rows]]


class _Converted(StoredTensor):
    def __init__(self, conversion: Conversion, name: str, blank: torch.Tensor) -> None:
        self._conversion, self._name = conversion, name
        self.shape, self.dtype_name = tuple(blank.shape), name_of(blank.dtype)

    def fill(self, target: memoryview, start: int) -> None:
        conversion, sources = self._conversion, self._conversion.sources
        if conversion.keeps_rows_apart():
            row = self.nbytes // self.shape[0]
            sources = conversion.sources_of_rows(slice(start // row, math.ceil((start + len(target)) / row)))
            start %= row
        result = conversion.run(sources, StoredTensor.whole)[self._name].contiguous()
        target[:] = memory_of(result)[start : start + len(target)]
