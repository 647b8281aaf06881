"""Local parameters, and what is split as they are, as global tensors. One rank can then read them alone."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Callable

import torch

from anyshard.errors import ShardingError
from anyshard.state.optimizer import as_global, whole_states
from anyshard.state.param import ShardedParam
from anyshard.state.sharded import ShardedState
from anyshard.state.summon import Summoned
from anyshard.tensors.synchronizer import Synchronizer
from anyshard.tensors.tensor import GlobalTensor
from anyshard.tensors.whole import value_of
from anyshard.versions.subclasses import read_grad

_CALL = "Reading on one rank"
#: Tensors that are split as weights are, such as moving averages, by their keys in a state dict.
Averages = Callable[[], Mapping[str, "tuple[ShardedParam, torch.Tensor]"]]


class Loan:
    """Nothing notices a write to a local parameter, so no rank may write from `open` until all have closed it."""

    def __init__(self, states: Sequence[ShardedState]) -> None:
        self._states, self._lent = states, dict[Any, Any]()
        self.is_shown = self.is_lazy = False

    def open(self, synchronizer: Synchronizer | None, optimizers: Iterable[Any], averages: Iterable[Averages]) -> bool:
        """On all ranks. False if they have not brought the same."""
        params, optimizers = [param for sharded in self._states for param in sharded.params], list(optimizers)
        for sharded in self._states:
            sharded.settle()

        def lend(param: ShardedParam, part: torch.Tensor | None) -> torch.Tensor:
            part = param.shard.new_zeros(()).expand(param.shard.shape) if part is None else part.detach().reshape(-1)
            return as_global(param, part, synchronizer) if param.is_split else part.view(param.shape)

        key = [param.name for param in params], len(optimizers)
        with (
            contextlib.nullcontext(True)
            if synchronizer is None
            else synchronizer.writing_shards(_CALL, key) as is_alike
        ):
            if is_alike:
                self._lent = {each: whole_states(each, lend) for each in optimizers}
                self._lent.update({param: lend(param, param.shard) for param in params})
                self._lent.update({(param, "grad"): lend(param, read_grad(param.local)) for param in params})
                self._lent.update({(each, name): lend(*parts) for each in averages for name, parts in each().items()})
        return bool(is_alike)

    def close(self) -> None:
        self._lent = {}

    def __getitem__(self, key: Any) -> Any:
        """A copy of what is lent for a parameter, `(parameter, "grad")`, an optimizer or `(averages, name)`."""
        if key not in self._lent:
            raise self.refusal()
        return self._copied(self._lent[key])

    @staticmethod
    def refusal() -> ShardingError:
        return ShardingError(
            "The other ranks hold most of this model and its optimizers, and do not stand by here. Register the hook "
            "on every rank, and give the runner all optimizers, in a dict."
        )

    def _copied(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._copied(each) for key, each in value.items()}
        if isinstance(value, GlobalTensor) and not self.is_lazy:
            return value_of(value, _CALL)
        return value.clone() if isinstance(value, torch.Tensor) else value

    @contextlib.contextmanager
    def lazily(self) -> Iterator[None]:
        """In this block the copies are global tensors, so nothing is gathered until it is used."""
        was_lazy, self.is_lazy = self.is_lazy, True
        try:
            yield
        finally:
            self.is_lazy = was_lazy

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """In this block the modules show the copies. Edits to them are lost."""
        earlier, self.is_shown = [sharded.summoned for sharded in self._states], True
        for sharded in self._states:
            sharded.summoned = _Borrowed(sharded, self)
        try:
            yield
        finally:
            self.is_shown = False
            for sharded, summoned in zip(self._states, earlier):
                sharded.summoned = summoned


class _Borrowed(Summoned):
    def __init__(self, sharded: ShardedState, loan: Loan) -> None:
        super().__init__(sharded.topology, (), _CALL, writes_back=False)
        self._loan, self._whole = loan, functools.cache(functools.partial(_with_gradient, loan))

    @property
    def is_all_open(self) -> bool:
        return True

    def look_up(self, param: ShardedParam) -> torch.Tensor:
        copy: torch.Tensor = self._loan[param] if self._loan.is_lazy else self._whole(param)
        return copy.to(param.layout.compute_dtype) if self.casts else copy

    def assign(self, param: ShardedParam, value: torch.Tensor) -> None:
        raise ShardingError(
            f"One rank alone tried to set {param.name!r}, of which each rank holds a piece. Load weights on every rank."
        )


def _with_gradient(loan: Loan, param: ShardedParam) -> torch.Tensor:
    copy = param.stand_in(loan[param])
    copy.grad = None if read_grad(param.local) is None else loan[param, "grad"]
    return copy
