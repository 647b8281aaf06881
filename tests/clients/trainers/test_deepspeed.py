"""Saves of the real DeepSpeed, against what its engine held."""

import os

import pytest
import torch

from anyshard import ShardedModel, ShardingError
from anyshard.formats.detect import Hints, open_checkpoint
from formats.samples import CODE, assert_same_tensors, cli, flat_tensors
from ranks import rank, run_on_ranks, world

os.environ["DS_ACCELERATOR"] = "cpu"
import deepspeed
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

HALF = {"bf16": {"enabled": True}}
CASES = {
    "1 aligned": (3, {"stage": 1, "parameter_alignment": True}, HALF),
    "1 with fp32 gradients": (2, {"stage": 1}, {**HALF, "data_types": {"grad_accum_dtype": "fp32"}}),
    "2 elastic": (2, {"stage": 2, "elastic_checkpoint": True}, {}),
    "2 on one rank": (1, {"stage": 2}, HALF),
    "3 in sub-groups": (3, {"stage": 3, "sub_group_size": 300}, {}),
    "3 bf16": (4, {"stage": 3}, HALF),
}


def optimizer_of(model, kind=torch.optim.AdamW):
    """With the frozen parameters, which DeepSpeed takes out."""
    named = list(model.named_parameters())
    groups = [{"params": [p for name, p in named if CODE["group_of"](name) == i]} for i in range(2)]
    return kind([{**group, **settings} for group, settings in zip(groups, CODE["GROUPS"])])


def train(folder, zero, more, kind=torch.optim.AdamW, **saving):
    os.environ.update(RANK=str(rank()), LOCAL_RANK=str(rank()), WORLD_SIZE=str(world()))
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled first
    model = CODE["build"]()
    config = {"train_micro_batch_size_per_gpu": 6, "zero_allow_untested_optimizer": True, **more}
    config["zero_optimization"] = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000, **zero}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer_of(model, kind), config=config)
    for step in range(2):
        engine.backward(CODE["loss"](engine, step, rank()))
        engine.step()
        engine.save_checkpoint(folder, client_state={"epoch": step}, **saving)
    if zero["stage"] < 3:  # DeepSpeed links its accessors once, before the second group has any state
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    expected = {"model/position": model.position}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        with deepspeed.zero.GatheredParameters([parameter], enabled=zero["stage"] == 3):
            expected[f"model/{name}"] = parameter.detach().clone()
        if parameter.requires_grad:
            expected[f"model/{name}"] = safe_get_full_fp32_param(parameter)
            for key in ("exp_avg", "exp_avg_sq") if name != "head.weight" and kind is torch.optim.AdamW else ():
                expected[f"optim/{name}/{key}"] = safe_get_full_optimizer_state(parameter, key)
                expected[f"optim/{name}/step"] = torch.tensor(2.0)
    return expected


def resume(folder):
    model = ShardedModel(CODE["build"]())
    optimizer = optimizer_of(model)
    assert model.load(folder, optimizer=optimizer)["epoch"] == 1
    model.save(folder.parent / "ours", optimizer=optimizer)


@pytest.mark.parametrize("case", CASES)
def test_weights_and_moments_are_the_engines(tmp_path, case):
    expected = run_on_ranks(CASES[case][0], train, tmp_path / "run", *CASES[case][1:])[0]
    assert_same_tensors(flat_tensors(open_checkpoint(tmp_path / "run", Hints())), expected)
    run_on_ranks(2, resume, tmp_path / "run")
    found = flat_tensors(open_checkpoint(tmp_path / "ours", Hints()))
    assert_same_tensors(found, {key: tensor.float() for key, tensor in expected.items()})


def test_a_plain_optimizer_resumes_from_a_round_robin_run(tmp_path):
    """DeepSpeed's own accessors ignore that order, so an unsharded twin is the reference."""
    run_on_ranks(3, train, tmp_path / "run", {"stage": 2, "round_robin_gradients": True}, {"gradient_clipping": 0})
    twin, model = CODE["build"](), CODE["build"]()
    theirs, ours = optimizer_of(twin), optimizer_of(model)
    for step in range(2):
        theirs.zero_grad()
        (sum(CODE["loss"](twin, step, index) for index in range(3)) / 3).backward()
        theirs.step()
    cli("convert", tmp_path / "run", tmp_path / "out.pt")
    saved = torch.load(tmp_path / "out.pt")
    for group in ours.param_groups:
        group["params"] = [parameter for parameter in group["params"] if parameter.requires_grad]
    ours.load_state_dict(saved["optimizer"])
    torch.testing.assert_close(saved["model"], twin.state_dict(), atol=1e-4, rtol=0)
    for parameter, other in zip(model.parameters(), twin.parameters()):
        torch.testing.assert_close(ours.state[parameter], theirs.state[other], atol=1e-5, rtol=0)


@pytest.mark.parametrize("stage", [2, 3])
def test_frozen_parameters_that_were_excluded_stay_as_they_are(tmp_path, stage):
    expected = run_on_ranks(2, train, tmp_path / "run", {"stage": stage}, {}, exclude_frozen_parameters=True)[0]
    run_on_ranks(2, resume, tmp_path / "run")
    assert_same_tensors(flat_tensors(open_checkpoint(tmp_path / "ours", Hints())), expected)


@pytest.mark.parametrize(
    ("stale", "kind"), [("zero_pp_rank_1_mp_rank_00_optim", torch.optim.SGD), ("mp_rank_00_model", torch.optim.AdamW)]
)
def test_a_file_of_the_save_before_is_noticed(tmp_path, stale, kind):
    run_on_ranks(2, train, tmp_path, {"stage": 2}, {}, kind)
    (tmp_path / "global_step1" / f"{stale}_states.pt").replace(tmp_path / "global_step2" / f"{stale}_states.pt")
    with pytest.raises(ShardingError, match="of one save"):
        open_checkpoint(tmp_path, Hints())
