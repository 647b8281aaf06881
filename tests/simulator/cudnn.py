"""Of cuDNN, only how `flatten_parameters()` moves a recurrent layer's weights into one new buffer."""

import warnings

import torch
import torch.backends.cudnn.rnn

_DTYPES = (torch.float16, torch.float32, torch.float64)
_aten = torch.library.Library("aten", "IMPL")


def _flatten(weights, *settings):
    with torch._C.DisableTorchFunction():
        buffer = torch.cat([weight.reshape(-1) for weight in weights])
        for weight, place in zip(weights, buffer.split([weight.numel() for weight in weights])):
            weight.set_(place.view(weight.shape))
    return buffer


def _is_acceptable(tensor):
    return torch.backends.cudnn.enabled and tensor.is_cuda and tensor.dtype in _DTYPES


def install():
    torch.backends.cudnn.is_acceptable = _is_acceptable
    torch.backends.cudnn.rnn.get_cudnn_mode = lambda mode: 0
    torch._use_cudnn_rnn_flatten_weight = lambda: True
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        _aten.impl("_cudnn_rnn_flatten_weight", _flatten, "CUDA")
