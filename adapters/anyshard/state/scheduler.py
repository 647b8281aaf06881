"""What a model's state knows of the runtime."""

from __future__ import annotations

import torch

from anyshard.state.param import ShardedParam


class Scheduler:
    """What the state must tell, and ask of, whatever computes with the model. This one computes nothing."""

    #: Whether a forward, or a method that runs as one, is running.
    is_busy = False
    #: The one that runs the units. Other threads find the parameters as they are at rest.
    thread = 0

    def look_up(self, param: ShardedParam) -> torch.Tensor:
        """What `module.weight` is right now."""
        return param.shown

    def lists_unsharded(self) -> bool:
        """Whether `parameters()` gives what `look_up` does."""
        return False

    def before_edit(self, param: ShardedParam) -> None:
        """User code may be about to write to this global parameter."""

    def after_edit(self, param: ShardedParam) -> None:
        """It has."""

    def before_direct_write(self, param: ShardedParam) -> None:
        """User code may be about to write to this shard as a plain tensor."""

    def before_step(self) -> None:
        """An optimizer may be about to write to any shard that has a gradient."""

    def before_piece_gradient(self) -> None:
        """Code is about to use a piece's `.grad`, and may go on to update the piece."""

    def note_step(self) -> None:
        """One has stepped, with no meeting."""

    def expect_writes(self) -> None:
        """The library is about to write to any of the shards."""

    def start_gradients(self) -> None:
        """A gradient is about to arrive by no unit."""

    def note_used(self, param: ShardedParam) -> None:
        """It has got one that is averaged already."""

    def divert_gradient(self, param: ShardedParam, gradient: torch.Tensor) -> torch.Tensor:
        """For a hook on another leaf that stands for the whole weight. Its gradient is averaged with the unit's."""
        return gradient

    def unreduced_gradient(self, param: ShardedParam) -> torch.Tensor | None:
        """What this rank has set aside for a later reduction."""

    def finish_gradients(self, averages: bool = False) -> None:
        """After `no_sync` the gradients stay each rank's own, unless `averages`."""

    def has_new_gradients(self, call: str) -> bool:
        """Whether the ranks have reduced gradients since `call` last asked, and so are known to be in step."""
        return False

    def reshard_all(self) -> None:
        """Free every gathered weight."""

    def settle(self) -> None:
        """End what is left of earlier work, so that the shards can be read and written."""
