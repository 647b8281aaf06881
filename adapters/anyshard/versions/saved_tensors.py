"""The stack of autograd's hooks for saved tensors, of which only the top pair runs."""

from __future__ import annotations

from typing import Any, Callable

import torch

Hooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]

_AUTOGRAD: Any = torch._C._autograd
push_hooks: Callable[..., None] = _AUTOGRAD._push_saved_tensors_default_hooks
pop_hooks: Callable[[], None] = _AUTOGRAD._pop_saved_tensors_default_hooks
are_hooks_allowed: Callable[[], bool] = _AUTOGRAD._saved_tensors_hooks_is_enabled
#: Before torch 2.8 it tells only whether there are any.
SHOWS_TOP_HOOKS = hasattr(_AUTOGRAD, "_top_saved_tensors_default_hooks")


def top_hooks() -> Hooks | None:
    return _AUTOGRAD._top_saved_tensors_default_hooks(True)  # type: ignore[no-any-return]


def as_internal(hooks: Hooks, outer: Hooks | None) -> Hooks:
    """From torch 2.16, selective checkpointing warns of the user's hooks. It looks past these, to `outer`."""
    vars(hooks[0]).update(_checkpoint_internal=True, _user_hooks=outer)
    return hooks


def has_hooks() -> bool:
    """Forbidding them fails if there are any. Call it only while they are allowed."""
    try:
        _AUTOGRAD._saved_tensors_hooks_disable("")
    except RuntimeError:
        return True
    finally:
        _AUTOGRAD._saved_tensors_hooks_enable()
    return False
