"""The parts of DINOv2's training loop that touch sharding, on the model of the legacy fixtures."""

from types import SimpleNamespace

import torch

from anyshard.dropin.dinov2 import get_fsdp_modules, get_fsdp_wrapper
from dropin.support import legacy
from ranks import device


def precision(strategy="FULL_SHARD", dtype="fp32"):
    dtypes = SimpleNamespace(param_dtype=dtype, reduce_dtype="fp32", buffer_dtype="fp32")
    return SimpleNamespace(sharding_strategy=strategy, mixed_precision=dtypes)


def wrapped_pair(config=None, **options):
    model = legacy.build_pair().to(device())
    for side in (model.student, model.teacher):
        for key in side:
            side[key] = get_fsdp_wrapper(config or precision(), modules_to_wrap={legacy.Block}, **options)(side[key])
    model.student.head._streams = model.teacher.backbone._streams
    return model


@torch.no_grad()
def update_teacher(model, momentum=0.9):
    students, teachers = (
        [piece for part in get_fsdp_modules(side) for piece in part.params] for side in (model.student, model.teacher)
    )
    torch._foreach_mul_(teachers, momentum)
    torch._foreach_add_(teachers, students, alpha=1 - momentum)
