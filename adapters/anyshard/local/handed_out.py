"""With local parameters a state dict holds copies, so an edit in place that would change a plain model is lost."""

from __future__ import annotations

import warnings

import torch


class HandedOut:
    """The copies since the model's last call."""

    def __init__(self) -> None:
        self._witnesses: dict[str, tuple[torch.Tensor, int]] = {}

    def add(self, name: str, copy: torch.Tensor) -> None:
        if not copy.is_inference() and not copy.is_meta:
            witness = copy.detach()  # it shares the count of edits, and lets go of the memory
            witness.data = copy.new_empty(0)
            self._witnesses[name] = witness, witness._version

    def forget(self) -> None:
        """A state dict is being loaded, which is the way in for edits."""
        self._witnesses.clear()

    def warn_of_edits(self) -> None:
        edited = [name for name, (witness, version) in self._witnesses.items() if witness._version != version]
        self.forget()
        if edited:
            warnings.warn(
                f"anyshard: {edited[0]!r} was edited in the state dict, and the model has not changed: with local "
                "parameters the state dict holds copies. Pass it to load_state_dict(), or drop "
                "parameters='local'.",
                stacklevel=1,
            )
