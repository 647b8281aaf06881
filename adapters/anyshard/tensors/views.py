"""Views move no data. They are worked out on the meta device, and remember where they lie in their base."""

from __future__ import annotations

from typing import Any

import torch

from anyshard.patching import Function
from anyshard.tensors import autograd
from anyshard.tensors.tensor import Args, Derivation, GlobalTensor, GlobalView, Kwargs, Window, make, tensors_in

NAMES = frozenset(
    """view reshape flatten unflatten ravel squeeze unsqueeze t T mT transpose swapaxes swapdims permute movedim
    moveaxis narrow select __getitem__ expand broadcast_to diagonal unfold as_strided contiguous split chunk
    unbind tensor_split split_with_sizes""".split()  # noqa: SIM905
)


def take(function: Function, args: Args, kwargs: Kwargs, records: bool) -> Any:
    """None if the result is no view, as after indexing with a list or reshaping a transpose."""
    tensor = args[0]
    if len(tensors_in(args, kwargs)) > 1 or not isinstance(tensor, GlobalTensor):
        return None
    view = tensor._anyshard_view
    with torch.inference_mode(False):
        flat = torch.empty(view.cell.storage.split.numel, dtype=view.cell.storage.dtype, device="meta")
        shown = view.of(flat)
        try:
            result = function(shown, *args[1:], **kwargs)
        except (RuntimeError, TypeError, NotImplementedError):  # the real function says what is wrong, if anything
            return None
    if result is shown:
        return tensor
    is_several = isinstance(result, (tuple, list))
    results = result if is_several else [result]
    if not all(each._base is flat and each.dtype == flat.dtype for each in results):
        return None
    made: list[torch.Tensor] = []
    for index, each in enumerate(results):
        new = GlobalView(view.cell, each.shape, window_of(each, flat), view.base)
        if not records:
            made.append(make(new))
            continue
        is_reshape = new.window is None and view.window is None and not is_several
        derivation = Derivation(
            function,
            (autograd.term_of(tensor), *args[1:]),
            dict(kwargs),
            index=index if is_several else None,
            is_reshape=is_reshape,
            is_elementwise=is_reshape,
        )
        made.append(autograd.record(new, derivation))
    return type(result)(made) if is_several else made[0]


def window_of(view: torch.Tensor, flat: torch.Tensor) -> Window | None:
    offset = int(view.storage_offset() - flat.storage_offset())
    if view.numel() == flat.numel() and view.is_contiguous() and not offset:
        return None
    return Window(view.shape, view.stride(), offset)
