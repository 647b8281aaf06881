"""What the autograd engine tells us only under private names."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Callable

import torch

from anyshard.versions.release import TORCH, private


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when the innermost running backward pass ends."""
    private(torch.autograd.Variable, "_execution_engine.queue_callback")(callback)


def before_node(node: Any, hook: Callable[[Any], None]) -> None:
    handle = node.register_prehook(hook)
    if TORCH == (2, 0):  # its garbage collector clears the hooks along with the node's Python wrapper
        node.metadata["anyshard"] = handle.hooks_dict_ref()


class _Hidden(threading.local):
    task = -1


_HIDDEN = _Hidden()


@contextlib.contextmanager
def hiding_backward() -> Iterator[None]:
    """For code that interrupts a pass before that has done anything, and is no part of it."""
    outer, _HIDDEN.task = _HIDDEN.task, _running_task()
    try:
        yield
    finally:
        _HIDDEN.task = outer


def _task_before_ids() -> int:
    try:
        after_backward(lambda: None)
    except RuntimeError:
        return -1
    return 0


_running_task: Callable[[], int] = getattr(torch._C, "_current_graph_task_id", _task_before_ids)


def is_backward_running() -> bool:
    return _running_task() not in (-1, _HIDDEN.task)


def may_be_in_custom_function() -> bool:
    """Whether the forward of a `torch.autograd.Function` is running. Old releases cannot tell."""
    if not hasattr(torch._C, "_is_fwd_grad_enabled"):
        return not torch.is_grad_enabled()
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def can_have_gradient(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def backward_fills_every_leaf() -> bool:
    """False under `torch.autograd.grad` and `backward(inputs=...)`."""
    return bool(private(torch.autograd, "_is_checkpoint_valid")())


class _WithoutGrad:
    """`torch.no_grad` for where grad mode is on, at a quarter of its cost."""

    def __enter__(self) -> None:
        torch._C._set_grad_enabled(False)

    def __exit__(self, *error: object) -> None:
        torch._C._set_grad_enabled(True)


_WITHOUT_GRAD, _AS_IT_IS = _WithoutGrad(), contextlib.nullcontext()


def outside_autograd() -> contextlib.AbstractContextManager[None]:
    """Buffers that are made under `inference_mode` could never be used for training."""
    if torch.is_inference_mode_enabled():
        return _outside_inference()
    return _WITHOUT_GRAD if torch.is_grad_enabled() else _AS_IT_IS


@contextlib.contextmanager
def _outside_inference() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


def is_latest_result(tensor: torch.Tensor) -> bool:
    """Whether this thread's newest autograd node has made it. From torch 2.1."""
    node = tensor.grad_fn
    return node is not None and node._sequence_nr() == number_of_newest_node()


def number_of_newest_node() -> int:
    """This thread's. Within the forward of a `torch.autograd.Function`, that is its own. From torch 2.1."""
    return torch.autograd._get_sequence_nr() - 1  # type: ignore[attr-defined, no-any-return]


def running_node() -> Any:
    """That of the innermost backward. From torch 2.0."""
    return torch._C._current_autograd_node()


def functions_behind(roots: Iterable[torch.Tensor]) -> Iterator[tuple[int, Any]]:
    """The nodes in their graph that a `torch.autograd.Function` has made, with their numbers.

    The compiler's are left out, since one of those stands for any number of operations.
    """
    for node in nodes_behind(roots):
        if isinstance(node, torch.autograd.function.BackwardCFunction) and not _is_compiled(node):
            yield node._sequence_nr(), node  # type: ignore[attr-defined]


def _is_compiled(node: Any) -> bool:
    return hasattr(node._forward_cls, "num_symints_saved_for_bw")


def nodes_behind(roots: Iterable[torch.Tensor], is_last: Callable[[Any], bool] = lambda _: False) -> Iterator[Any]:
    """Each node of their graph once, but none that only lies behind a last one."""
    seen, left = set(), [each.grad_fn for each in roots]
    while left:
        if (node := left.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            if not is_last(node):
                left += [earlier for earlier, _ in node.next_functions]


def count_edits(tensors: list[torch.Tensor]) -> None:
    """As if each had been edited in place. They need no memory."""
    if TORCH >= (2, 6):
        torch.autograd.graph.increment_version(tensors)
        return
    for tensor in tensors:
        torch.detach(tensor).as_strided((0,), (1,)).zero_()


#: On any device.
is_autocasting: Callable[[], bool] = getattr(
    torch._C, "_is_any_autocast_enabled", lambda: torch.is_autocast_enabled() or torch.is_autocast_cpu_enabled()
)


def can_hold(parameter: torch.Tensor, data: torch.Tensor) -> bool:
    """Whether `parameter.data = data` works. It does not across the meta device."""
    return bool(private(torch, "_has_compatible_shallow_copy_type")(parameter, data))
