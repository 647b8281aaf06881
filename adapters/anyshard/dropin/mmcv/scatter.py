"""Puts a batch on one device, in the form that mmcv's scatter gives. That one fails on GPUs from torch 2.1."""

from __future__ import annotations

import copy
from typing import Any

import torch
from mmcv.parallel import DataContainer

from anyshard.errors import ShardingError


def scatter(value: Any, device: torch.device) -> Any:
    if isinstance(value, DataContainer):
        # Collating makes a list with one entry per GPU of the process.
        if isinstance(value.data, list) and len(value.data) != 1:
            raise ShardingError(
                f"A DataContainer has {len(value.data)} parts, one for each of that many GPUs, but a rank has one "
                "device. Build the data loader with dist=True, so that its batch size is samples_per_gpu."
            )
        data = value.data[0] if isinstance(value.data, list) else value.data
        return data if value.cpu_only else scatter(data, device)
    if isinstance(value, torch.Tensor):
        # A copy to the CPU that does not block could be read before it has arrived.
        return value.to(device, non_blocking=device.type == "cuda").contiguous()
    if isinstance(value, (list, tuple)):
        items = [scatter(item, device) for item in value]
        if isinstance(value, list):
            return items
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, dict):
        moved = copy.copy(value)
        for key, item in value.items():
            moved[key] = scatter(item, device)
        return moved
    return value
