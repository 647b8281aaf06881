"""What a backend must do: hold one flat tensor in equal ranges, gather it, and reduce its gradient."""

from __future__ import annotations

import abc
import dataclasses
import enum
import inspect
from collections.abc import Collection, Mapping
from typing import Any, Callable, ClassVar

import torch

from anyshard.backends.replicas import Replicas
from anyshard.errors import ShardingError, did_you_mean
from anyshard.ranks.topology import Team, Topology


class Level(enum.Enum):
    NATIVE = "native"
    EMULATED = "emulated"
    IGNORED = "ignored"  # a speed hint with no equivalent
    REFUSED = "refused"


@dataclasses.dataclass(frozen=True)
class Support:
    level: Level
    reason: str = ""
    #: What to install to get the feature in full.
    requirement: str = ""


NATIVE, EMULATED = Support(Level.NATIVE), Support(Level.EMULATED)


@dataclasses.dataclass(frozen=True)
class HolderSpec:
    topology: Topology
    compute_dtype: torch.dtype
    reduce_dtype: torch.dtype
    offload: bool
    options: Mapping[str, Any]

    def among(self, team: Team) -> Replicas:
        return Replicas(team, self.topology.device, self.reduce_dtype)


class Holder(abc.ABC):
    """One flat tensor. All ranks of the shard group make the same calls in the same order."""

    #: This rank's range, in the stored dtype. Edits show in the next gather.
    shard: torch.Tensor
    #: If `reduce` ends with this one's `average`, accumulation can put that off.
    replicas: Replicas | None = None
    #: Whether freed memory returns only once the device has caught up, so that gathers need a limit.
    frees_lazily = False
    #: Whether `gather` leaves the collective's output unread, so that on the CPU it may return before that is full.
    gathers_in_place = False
    #: The same for `reduce`.
    reduces_in_place = False
    #: Whether `reduce` may be called while the tensor is free.
    reduces_ungathered = False
    #: Whether `reduce` also takes its gradient in the reduce dtype, where that is wider than the compute dtype.
    takes_wide_gradients = False
    #: Whether it has `reduce_and_keep`, without which `memory_budget` keeps weights only until backward.
    can_keep = False
    #: Set for a call while other code has the gathered memory. `free` and `reduce` then leave that as it is, and
    #: `gather` fills it where it lies. The ranks differ in this, so it must not change their collectives.
    keeps_memory = False

    @abc.abstractmethod
    def gather(self) -> torch.Tensor:
        """The whole tensor in the compute dtype, in the same storage every time."""

    @abc.abstractmethod
    def free(self) -> None:
        """Shrink the gathered storage to nothing."""

    @abc.abstractmethod
    def reduce(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        """Pop the whole gradient from `gradients`; return this rank's range of its mean over all ranks.

        The tensor is gathered before the call and free after it. The caller owns the result, which is no view
        of the whole gradient if the tensor is sharded. On a GPU it need be complete only for the current stream, even
        where it lies on the CPU.
        """

    def reduce_and_keep(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        """As `reduce`, but the tensor stays gathered."""
        raise NotImplementedError


class Backend(abc.ABC):
    """One per model. Other packages can add a subclass under the entry point group `anyshard.backends`."""

    name: ClassVar[str]
    shards: ClassVar[bool] = True
    #: What to install when the backend is missing.
    requirement: ClassVar[str] = ""
    #: The features that this backend does itself or cannot have. Shared code emulates all others, except for
    #: those in `HolderSpec`, which its holders must honour.
    support: ClassVar[Mapping[str, Support]] = {}

    @classmethod
    def why_missing(cls) -> str | None:
        """Why the backend cannot run here, with the repair."""
        return None

    @classmethod
    def is_recommended(cls) -> bool:
        return True

    def check_options(self, options: Mapping[str, Any]) -> None:
        """Refuse `backend_options` that the library lacks, or that we set ourselves. By default that is all."""
        self._check_keywords(options, lambda: None, ())

    @abc.abstractmethod
    def hold(self, flat: torch.Tensor, spec: HolderSpec) -> Holder:
        """Take over `flat`, whose length is a multiple of the shard group's size."""

    def _check_keywords(self, options: Mapping[str, Any], function: Callable[..., Any], ours: Collection[str]) -> None:
        accepted = [name for name in inspect.signature(function).parameters if name not in ours]
        for name in options:
            if name in ours:
                raise ShardingError(
                    f"backend_options cannot set {name!r}: anyshard decides it, so that each rank holds one range of "
                    "each parameter and results stay the same on every backend. Use anyshard's own options."
                )
            if name not in accepted:
                raise ShardingError(
                    f"backend_options has {name!r}, which {self.name} does not take on torch {torch.__version__}."
                    + (did_you_mean(name, accepted) or f" It takes {', '.join(accepted) or 'none'}.")
                )
