"""The handles of `torch.distributed` calls on global tensors. The calls themselves ran on gathered copies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import torch


class Transfer:
    """Like torch's `Work`, to which it passes all else."""

    def __init__(
        self, work: Any, tensors: Sequence[torch.Tensor] = (), after_wait: Callable[[], object] | None = None
    ) -> None:
        self._work, self._tensors, self._after_wait = work, tensors, after_wait

    def wait(self, *args: Any, **kwargs: Any) -> Any:
        result = self._work.wait(*args, **kwargs)
        after_wait, self._after_wait = self._after_wait, None
        if after_wait is not None:
            after_wait()
        return result

    def result(self) -> list[torch.Tensor]:
        """The caller's tensors. torch's own would be the gathered copies."""
        self.wait()
        return list(self._tensors)

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        future.set_result(self.result())
        return future

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)
