"""FSDPCheckpointer itself needs fvcore, and is in tests/clients."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import ShardingStrategy

from anyshard import ShardingError
from anyshard.dropin import dinov2
from anyshard.dropin.dinov2 import container
from dropin.student_teacher import precision, update_teacher, wrapped_pair
from dropin.support import LEGACY, assert_resumes, legacy, legacy_loss, saved_optimizer
from parity import assert_same_gradients, assert_same_weights, sgd
from ranks import device, on_ranks, rank


@on_ranks(2)
def test_student_and_teacher_train_like_the_plain_pair(sharding_backend):
    model, plain = wrapped_pair(precision("SHARD_GRAD_OP"), backend=sharding_backend), legacy.build_pair().to(device())
    assert [unit.name for unit in model.student.backbone.plan.units] == ["", "blocks.0", "blocks.1", "blocks.2"]
    scaler, optimizer, twin = dinov2.ShardedGradScaler(), sgd(model.student), sgd(plain.student)
    for step in range(2):
        scaler.scale(legacy_loss(model, step)).backward()
        dinov2.reshard_fsdp_model(model.teacher)
        scaler.unscale_(optimizer)
        legacy_loss(plain, step).backward()
        for key in model.student:
            model.student[key].clip_grad_norm_(0.1)
            nn.utils.clip_grad_norm_(plain.student[key].parameters(), 0.1)
        assert_same_gradients(model, plain)
        scaler.step(optimizer)
        scaler.update()
        twin.step()
        update_teacher(model)
        for teacher, student in zip(plain.teacher.parameters(), plain.student.parameters()):
            teacher.lerp_(student.detach(), 0.1)
        for each in (optimizer, twin):
            each.zero_grad(set_to_none=True)
    assert_same_weights(model, plain)


@on_ranks(2)
def test_the_small_helpers():
    plain = nn.Linear(3, 3)
    whole, split = (
        dinov2.get_fsdp_wrapper(precision(name, "bf16"))(nn.Linear(3, 3)) for name in ("NO_SHARD", "FULL_SHARD")
    )
    assert (whole.sharding_strategy, split.sharding_strategy) == (
        ShardingStrategy.NO_SHARD,
        ShardingStrategy.FULL_SHARD,
    )
    assert [dinov2.is_fsdp(each) for each in (plain, whole, split)] == [False, True, True]
    assert [dinov2.is_sharded_fsdp(each) for each in (plain, whole, split)] == [False, False, True]
    assert dinov2.rankstr() == f"rank_{rank()}"
    assert split(torch.ones(3, device=device())).dtype == torch.bfloat16
    dinov2.free_if_fsdp(plain)
    assert split._runtime.handles[0].is_unsharded
    dinov2.free_if_fsdp(split)
    assert not split._runtime.handles[0].is_unsharded
    with pytest.raises(ShardingError, match="mixed_precision"):
        dinov2.get_fsdp_wrapper({"sharding_strategy": "FULL_SHARD"})


@on_ranks(2)
def test_an_old_run_resumes_and_saves_as_one_model(tmp_path):
    fixture, model = "dinov2_torch21_w3", wrapped_pair()
    optimizer = saved_optimizer(fixture, model)
    assert container.load(model, LEGACY / fixture / "checkpoint", optimizer) == {"iteration": 3}
    model.temperature = nn.Parameter(torch.ones(2, device=device()), requires_grad=False)
    container.save(model, tmp_path, optimizer, None)
    model = wrapped_pair()
    model.temperature = nn.Parameter(torch.zeros(2, device=device()))
    optimizer = saved_optimizer(fixture, model)
    container.load(model, tmp_path, optimizer)
    assert dict(model.named_parameters())["temperature"].tolist() == [1, 1]
    assert_resumes(fixture, model, optimizer, lambda: update_teacher(model))
