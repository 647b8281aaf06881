"""Views move no data. They are worked out on the meta device, and remember where they lie in their base."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from anyshard.tensors import autograd
from anyshard.tensors.tensor import Derivation, GlobalTensor, GlobalView, make, tensors_in

NAMES = frozenset(
    """view reshape flatten unflatten ravel squeeze unsqueeze t T mT transpose swapaxes swapdims permute movedim
    moveaxis narrow select __getitem__ expand broadcast_to diagonal unfold as_strided contiguous split chunk
    unbind tensor_split split_with_sizes""".split()  # noqa: SIM905
)


def take(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], records: bool) -> Any:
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
    results = result if isinstance(result, (tuple, list)) else [result]
    if result is shown:
        return tensor
    if not all(each._base is flat and each.dtype == flat.dtype for each in results):
        return None
    made = []
    for index, each in enumerate(results):
        is_all = each.numel() == flat.numel() and each.is_contiguous() and not each.storage_offset()
        new = GlobalView(
            view.cell, each.shape, None if is_all else (each.shape, each.stride(), each.storage_offset()), view.base
        )
        if records:
            is_reshape, rest = is_all and view.window is None and results is not result, args[1:]
            chosen = index if results is result else None
            derivation = Derivation(
                function, (autograd.term_of(tensor), *rest), dict(kwargs), chosen, is_reshape, is_reshape
            )
        made.append(autograd.follow(new, derivation) if records else make(new))
    return type(result)(made) if results is result else made[0]
