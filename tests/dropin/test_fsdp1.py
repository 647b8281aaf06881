"""The FSDP1 drop-in. The yardstick is the same script on torch's own class, on the same ranks."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as checkpointing
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy, StateDictType, wrap
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from anyshard import ShardingError
from anyshard.dropin import fsdp1
from anyshard.state import sharded_states_in
from anyshard.versions import cpu
from parity import TORCH, WIDTH, Block, Net, seeded, sgd, token_loss, vector_loss
from ranks import device, on_gpu, on_ranks, rank
from under_ddp import assert_same, plain

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
needs_2_1 = pytest.mark.skipif(TORCH < (2, 1), reason="the script uses what came with torch 2.1")
BY_BLOCK = functools.partial(wrap.transformer_auto_wrap_policy, transformer_layer_cls={Block})


def stock():
    """torch's own class needs streams, and collectives that gloo lacks."""
    return contextlib.nullcontext() if on_gpu() else cpu.for_fsdp1(offload=False)


def shard(module, cls=FSDP, **arguments):
    return cls(module, **{"device_id": device(), **arguments})


def by_block(make=Net, **arguments):
    return shard(seeded(make), auto_wrap_policy=BY_BLOCK, **arguments)


def train(model, optimizer, steps=range(2), loss=token_loss):
    for step in steps:
        optimizer.zero_grad()
        loss(model, step, rank()).backward()
        optimizer.step()


def clip(model, most):
    return model.clip_grad_norm_(most) if TORCH >= (2, 0) else None  # before, torch's needs a GPU and returns nothing


def same_as_stock(script, backend="auto"):
    with stock():
        expected = plain(script())
    fsdp1.install(backend)
    assert_same(plain(script()), expected, 1e-5, script.__name__)
    fsdp1.uninstall()


def clamps_before_backward():
    model = by_block(lambda: nn.Sequential(Block(), Block()))
    loss = vector_loss(model, 0, rank())
    for parameter in model.parameters():
        parameter.data.clamp_(-0.1, 0.1)
    if on_gpu() and not sharded_states_in(model):
        torch.cuda.synchronize()  # torch's own class gathers on a stream that does not wait for the edit
    loss.backward()
    sgd(model).step()
    return vector_loss(model, 1, rank()).item()


@needs_2_1
@on_ranks(2)
def test_backward_sees_an_edit_of_data_if_the_root_has_no_weights(sharding_backend):
    same_as_stock(clamps_before_backward, sharding_backend)


def usual_script(cls, saved=None):
    syncs = on_gpu()  # torch refuses that on the CPU
    model = shard(seeded(Net, rank() * syncs).to(device()), cls, auto_wrap_policy=BY_BLOCK, sync_module_states=syncs)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    seen = [[type(each.module).__name__ for each in FSDP.fsdp_modules(model)], isinstance(model.blocks[0], cls)]
    assert FSDP.fsdp_modules(model, root_only=True) == [model]
    if saved is not None:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(FSDP.scatter_full_optim_state_dict(None if rank() else saved["optimizer"], model))
    for step in range(2):
        with model.no_sync():
            token_loss(model, 10 + step, rank()).backward()
        token_loss(model, step, rank()).backward()
        seen.append(clip(model, 0.5))
        optimizer.step()
        optimizer.zero_grad()
    with FSDP.summon_full_params(model):
        seen.append({name: each.detach().clone() for name, each in sorted(model.named_parameters())})
        model.head.bias.data.mul_(2)
    config = fsdp.FullStateDictConfig(offload_to_cpu=on_gpu(), rank0_only=True)  # torch cannot, on the CPU
    with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, config):
        file = [{"model": model.state_dict(), "optimizer": FSDP.full_optim_state_dict(model, optimizer)}]
    assert rank() == 0 or not file[0]["model"]
    dist.broadcast_object_list(file)
    state = file[0]["optimizer"]["state"]
    seen += [dict(sorted(file[0]["model"].items())), {name: state[name]["exp_avg"] for name in sorted(state)}]
    return plain(seen), file[0], bool(sharded_states_in(model))


@pytest.mark.core
@on_ranks(2)
def test_a_resumed_run_gives_the_plain_result():
    """Before torch 2.1 its own class cannot save an optimizer on the CPU, so the plain model is the yardstick."""
    fsdp1.install()
    first, second, twin = by_block(), by_block(), seeded(Net).to(device())
    train(first, optimizer := sgd(first))
    assert second.load_state_dict({"stray": torch.ones(1)}, strict=False).missing_keys[-1] == "head.bias"
    second.load_state_dict(first.state_dict())
    state, optimizer = FSDP.full_optim_state_dict(first, optimizer, rank0_only=False), sgd(second)
    optimizer.load_state_dict(FSDP.shard_full_optim_state_dict(state, second))
    train(second, optimizer, [2])
    train(twin, sgd(twin), range(3), lambda each, step, _: sum(token_loss(each, step, at) for at in (0, 1)) / 2)
    assert_same(plain(second.state_dict()), plain(twin.state_dict()), 1e-5, "weights")


@needs_2_1
@pytest.mark.core
@on_ranks(3)
def test_a_usual_script_gives_its_stock_result_and_each_resumes_the_other(backend):
    with stock():
        expected, stock_file, is_sharded = usual_script(FSDP)
        resumed = usual_script(FSDP, stock_file)[0]
    assert not is_sharded
    fsdp1.install(backend)
    actual, our_file, is_sharded = usual_script(FSDP)
    assert is_sharded
    assert_same(actual, expected, 1e-5, "installed")
    fsdp1.uninstall()
    cls = type("FullyShardedDataParallel", (fsdp1.FullyShardedDataParallel,), {})
    imported = usual_script(cls, stock_file)[0]
    assert_same([imported[0], *imported[2:]], [resumed[0], *resumed[2:]], 1e-5, "from the stock file")
    with stock():
        assert_same(usual_script(FSDP, our_file)[0], resumed, 1e-5, "from our file")


def nested_by_hand():
    module = seeded(Net)
    strategies = ShardingStrategy.FULL_SHARD, ShardingStrategy.SHARD_GRAD_OP, ShardingStrategy.NO_SHARD
    for index, strategy in enumerate(strategies):
        module.blocks[index] = shard(module.blocks[index], sharding_strategy=strategy)
    return shard(module)


def by_size():
    policy = functools.partial(wrap.size_based_auto_wrap_policy, min_num_params=60)
    return shard(seeded(lambda: untied(Net())), auto_wrap_policy=policy)


def untied(module):
    module.head.weight = nn.Parameter(module.head.weight.detach().clone())
    return module


def with_enable_wrap():
    module = seeded(Net)
    with wrap.enable_wrap(wrapper_cls=FSDP, device_id=device()):
        module.blocks[1] = wrap.wrap(module.blocks[1])
        return wrap.wrap(module)


def with_ignored_modules():
    module = seeded(Net).to(device())
    return shard(module, auto_wrap_policy=BY_BLOCK, ignored_modules=[module.blocks[0].up, module.blocks[2]])


def recompute(model):
    wrapper = functools.partial(
        checkpointing.checkpoint_wrapper, checkpoint_impl=checkpointing.CheckpointImpl.NO_REENTRANT
    )
    checkpointing.apply_activation_checkpointing(model, wrapper, lambda each: isinstance(each, Block))
    return model


def recomputed_before():
    return by_block(lambda: recompute(Net()))


def recomputed_after():
    return recompute(by_block())


def applied_after():
    return by_block().apply(lambda each: isinstance(each, nn.LayerNorm) and nn.init.constant_(each.weight, 0.5))


def with_ignored_states():
    module = seeded(Net).to(device())
    ignored = [module.blocks[0].up.weight, module.head.bias]
    return shard(module, auto_wrap_policy=wrap.ModuleWrapPolicy({Block}), ignored_states=ignored, use_orig_params=True)


def on_meta():
    with torch.device("meta"):
        return nn.Sequential(nn.Embedding(11, WIDTH), Block(), Block(), nn.Linear(WIDTH, 11))


def initialised_by_a_function():
    def initialise(module):
        module.to_empty(device=device(), recurse=False)
        for each in module.parameters(recurse=False):
            nn.init.normal_(each, std=0.3)

    return by_block(on_meta, param_init_fn=initialise)


def real_on_rank_0_only():
    module = on_meta()
    if rank() == 0:
        torch.manual_seed(0)
        module.to_empty(device="cpu").apply(lambda each: getattr(each, "reset_parameters", bool)())
    allocate = None if rank() == 0 else lambda each: each.to_empty(device=device(), recurse=False)
    return shard(module, auto_wrap_policy=BY_BLOCK, param_init_fn=allocate, sync_module_states=True)


def trained(build):
    def script():
        model = build()
        optimizer = sgd(model)
        token_loss(model, 9, rank()).backward()
        norm = clip(model, 1e9)
        train(model, optimizer)
        wrappers = [name.replace("_fpw_module.", "") for name, each in model.named_modules() if isinstance(each, FSDP)]
        return wrappers, norm, dict(sorted(model.state_dict().items()))

    script.__name__ = str(build)
    return script


@pytest.mark.core
@on_ranks(2)
def test_ways_to_wrap(sharding_backend):
    builds = [nested_by_hand, by_size, with_enable_wrap, recomputed_after, applied_after]
    if TORCH >= (2, 1):
        builds += [with_ignored_modules, with_ignored_states, recomputed_before, initialised_by_a_function]
    for build in builds:
        same_as_stock(trained(build), sharding_backend)


@needs_2_1
@on_ranks(2)
def test_a_model_that_only_rank_0_has_loaded():
    fsdp1.install()
    model, twin = real_on_rank_0_only(), on_meta().to_empty(device="cpu")
    seeded(lambda: twin.apply(lambda each: getattr(each, "reset_parameters", bool)()))
    assert_same(plain(model.state_dict()), plain(twin.state_dict()), 0, "weights")


@needs_2_1
@on_ranks(4)
def test_hybrid_strategies():
    groups = dist.new_subgroups(2)[0], dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0]
    for strategy in ShardingStrategy.HYBRID_SHARD, ShardingStrategy._HYBRID_SHARD_ZERO2:
        build = functools.partial(by_block, sharding_strategy=strategy, process_group=groups)
        same_as_stock(trained(build))
        fsdp1.install()
        assert sharded_states_in(build())[0].plan.shard_size == 2
        fsdp1.uninstall()


@needs_2_1
@on_ranks(2)
def test_each_wrap_has_its_own_precision(sharding_backend):
    def script():
        half = fsdp.MixedPrecision(torch.bfloat16, torch.float32, cast_forward_inputs=True)
        full = fsdp.MixedPrecision(torch.float32, cast_forward_inputs=True)
        module = seeded(lambda: nn.Sequential(Block(), Block(), Block()))
        dtypes = []
        for index, precision in enumerate([half, full, half]):
            module[index].up.register_forward_hook(lambda _, __, output: dtypes.append(str(output.dtype)))
            module[index] = shard(module[index], mixed_precision=precision)
        train(model := shard(module), sgd(model), loss=vector_loss)
        return dtypes, model.state_dict()

    same_as_stock(script, sharding_backend)


@pytest.mark.skipif(TORCH < (2, 3), reason="torch's scaler runs on the CPU from 2.3")
@on_ranks(2)
def test_torchs_scaler_skips_on_all_ranks():
    def script():
        model, scaler = by_block(), ShardedGradScaler(device().type, init_scale=4.0)
        optimizer = sgd(model)
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(token_loss(model, step, rank())).backward()
            if (step, rank()) == (1, 0):
                next(each.grad for each in model.parameters() if each.numel()).fill_(float("inf"))
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale(), dict(sorted(model.state_dict().items()))

    same_as_stock(script)


@pytest.mark.skipif(TORCH < (2, 2), reason="dcp.save came with torch 2.2")
@on_ranks(2)
def test_sharded_checkpoints_cross_both_ways(tmp_path):
    import torch.distributed.checkpoint as dcp

    def job(source, target):
        model = by_block(use_orig_params=True)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
        train(model, optimizer, [0])
        with FSDP.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
            if source:
                state = {"model": model.state_dict(), "optimizer": FSDP.optim_state_dict(model, optimizer)}
                dcp.load(state, checkpoint_id=tmp_path / source)
                model.load_state_dict(state["model"])
                optimizer.load_state_dict(FSDP.optim_state_dict_to_load(model, optimizer, state["optimizer"]))
            train(model, optimizer, [1, 2])
            state = {"model": model.state_dict(), "optimizer": FSDP.optim_state_dict(model, optimizer)}
            dcp.save(state, checkpoint_id=tmp_path / target)
        return plain(dict(sorted(model.state_dict().items())))

    with stock():
        job(None, "stock")
        expected = job("stock", "stock again")
    fsdp1.install()
    job(None, "ours")
    assert_same(job("stock", "ours again"), expected, 1e-5, "from the stock folder")
    fsdp1.uninstall()
    with stock():
        assert_same(job("ours", "stock from ours"), expected, 1e-5, "from our folder")


@on_ranks(2)
def test_what_cannot_be_honoured_is_refused_by_name():
    fsdp1.install()
    with pytest.raises(ShardingError, match="keep_low_precision_grads"):
        by_block(mixed_precision=fsdp.MixedPrecision(torch.bfloat16, keep_low_precision_grads=True))
    with pytest.raises(ShardingError, match="register_comm_hook"):
        by_block().register_comm_hook(None, print)
    with pytest.raises(ShardingError, match="outermost"):
        by_block().blocks[0].clip_grad_norm_(1)
    module = seeded(Net)
    module.blocks[0] = shard(module.blocks[0], mixed_precision=fsdp.MixedPrecision(torch.float16))
    with pytest.raises(ShardingError, match=r"the model and of 'blocks\.0' differ in param_dtype"):
        shard(module, mixed_precision=fsdp.MixedPrecision(torch.bfloat16))


class Unsorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.z, self.a = (shard(nn.Linear(4, 4, bias=False), fsdp1.FullyShardedDataParallel) for _ in range(2))

    def forward(self, x):
        return self.z(x) + 5 * self.a(x)


def momenta(named):
    return {name: each["momentum_buffer"].unique().tolist() for name, each in named["state"].items()}


@needs_2_1
@on_ranks(2)
def test_optimizer_state_keeps_its_parameter_whatever_the_dicts_keys():
    from torch.distributed.optim import _NamedOptimizer

    to_named = fsdp1.FullyShardedDataParallel.optim_state_dict  # from before the first wrap
    model, expected = Unsorted(), {"z.weight": [1.0], "a.weight": [5.0]}
    by_names = _NamedOptimizer(dict(model.named_parameters()), torch.optim.SGD, module=model, lr=0.1, momentum=0.9)
    usual = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model(torch.ones(1, 4, device=device())).sum().backward()
    by_names.step()
    usual.step()
    assert momenta(to_named(model, by_names)) == expected
    assert momenta(to_named(model, usual, {"state": usual.state_dict()["state"]})) == expected
    by_names.step()
    by_names.load_state_dict(FSDP.optim_state_dict_to_load(model, by_names, to_named(model, usual), True))
    assert momenta(to_named(model, by_names)) == expected
    usual.state.clear()
    saved = to_named(model, by_names)
    usual.load_state_dict(FSDP.shard_full_optim_state_dict(saved, model, optim_input=model.parameters()))
    assert momenta(to_named(model, usual)) == expected
    with pytest.raises(ShardingError, match=r"'module\.z\.weight', which the model lacks"):
        FSDP.optim_state_dict_to_load(model, usual, {"state": {"module.z.weight": saved["state"]["z.weight"]}})


@pytest.mark.parametrize("forgetful", [0, 1])
@on_ranks(2)
def test_state_that_one_rank_lacks_is_an_error_on_all(forgetful):
    fsdp1.install()
    gather, model = FSDP.full_optim_state_dict, Unsorted()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model(torch.ones(1, 4, device=device())).sum().backward()
    optimizer.step()
    if rank() == forgetful:
        optimizer.state.clear()
    with pytest.raises(ShardingError, match=r"Only some of the ranks .* 'weight' .* 'momentum_buffer'"):
        gather(model, optimizer)


@on_ranks(2)
def test_a_checkpoint_wrapper_at_the_top(sharding_backend):
    def script():
        model = shard(checkpointing.checkpoint_wrapper(seeded(Block), checkpointing.CheckpointImpl.NO_REENTRANT))
        train(model, sgd(model), loss=vector_loss)
        return vector_loss(model, 5, 0)

    same_as_stock(script, sharding_backend)


class WrittenOut(FSDP):
    """Its forward calls torch's private steps, and computes with a weight in between."""

    def forward(self, x):
        from torch.distributed.fsdp import _runtime_utils as steps

        handle = self._handle
        args, kwargs = steps._root_pre_forward(self, self, (x,), {})
        assert handle.flat_param.requires_grad and not hasattr(handle.flat_param, "_post_backward_hook_handle")
        args, kwargs = steps._pre_forward(self, handle, steps._pre_forward_unshard, self.module, args, kwargs)
        output = self.module(*args, **kwargs)
        if isinstance(self.module, Block):
            output = output + self.module.up.weight[1].sum()
        return steps._post_forward(self, handle, steps._post_forward_reshard, self, None, output)


@needs_2_1
@on_ranks(2)
def test_a_subclass_may_write_its_forward_out(backend):
    def script():
        half = fsdp.MixedPrecision(torch.float64, torch.float32)
        inner = shard(seeded(Block), WrittenOut, mixed_precision=half)
        models = [
            shard(nn.Sequential(inner, seeded(lambda: nn.Linear(WIDTH, WIDTH))), WrittenOut, mixed_precision=half)
        ]
        models.append(shard(seeded(Block), WrittenOut, mixed_precision=half))
        for model in models:
            train(model, sgd(model), loss=vector_loss)
        return [dict(sorted(model.state_dict().items())) for model in models]

    same_as_stock(script, backend)
    model = shard(Block(), fsdp1.FullyShardedDataParallel)
    for owner, name in (model, "_all_handles"), (model._handle, "unshard"), (model._handle.flat_param, "_fqns"):
        assert not hasattr(owner, name)
        with pytest.raises(ShardingError, match=name):
            getattr(owner, name)


def rows_in(value):
    """This rank's part of an entry of a sharded state dict, and what kind it is."""
    if hasattr(value, "to_local"):
        return str(value.placements), list(value.shape), value.to_local().cpu()
    shards = [(shard.metadata.shard_offsets, shard.tensor.cpu()) for shard in value.local_shards()]
    return type(value.sharding_spec()).__name__, shards


@pytest.mark.skipif(TORCH < (2, 3), reason="torch's helper and its meshes are from 2.3")
@on_ranks(4)
def test_sharded_state_dicts_have_torchs_rows(sharding_backend):
    from torch.distributed._state_dict_utils import _gather_state_dict
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh(device().type, (2, 2), mesh_dim_names=("copies", "shards"))
    hybrid = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD}
    groups = mesh.get_group(1), mesh.get_group(0)

    def script():
        seen = []
        for arguments in {}, {"process_group": groups, **hybrid}, {"device_mesh": mesh, **hybrid}:
            model = shard(seeded(lambda: nn.Sequential(nn.Linear(WIDTH, 5), nn.Linear(5, 4))), **arguments)
            seen.append((model.rank, model.world_size))
            train(model, optimizer := sgd(model), [0], vector_loss)
            with FSDP.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
                state, named = model.state_dict(), FSDP.optim_state_dict(model, optimizer)
                seen.append({name: rows_in(value) for name, value in sorted(state.items())})
                seen.append(rows_in(named["state"]["0.weight"]["momentum_buffer"]))
                seen.append(_gather_state_dict(dict(sorted(state.items())), pg=model.process_group, device=device()))
                train(model, optimizer, [1], vector_loss)
                model.load_state_dict(state)
                optimizer.load_state_dict(FSDP.optim_state_dict_to_load(model, optimizer, named))
            train(model, optimizer, [2], vector_loss)
            seen.append(vector_loss(model, 3, 0))
        return seen

    same_as_stock(script, sharding_backend)


@needs_2_1
@on_ranks(2)
def test_a_batch_norm_follows_statistics_that_the_script_has_cast(sharding_backend):
    def script():
        seen = []
        for is_cast_first in True, False:
            module = seeded(lambda: nn.Sequential(nn.Linear(WIDTH, 3), nn.BatchNorm1d(3)))
            wrap_it = functools.partial(shard, mixed_precision=fsdp.MixedPrecision(torch.float64, torch.float32))
            model = None if is_cast_first else wrap_it(module)
            module[1].running_mean, module[1].running_var = (each.double() for each in [*module[1].buffers()][:2])
            model = wrap_it(module) if is_cast_first else model
            train(model, sgd(model), loss=vector_loss)
            seen += [module[1].running_var, vector_loss(model.eval(), 3, 0)]
        return seen

    same_as_stock(script, sharding_backend)


class Adapted(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second, self.adapter = first, second, nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        assert isinstance(self.first, nn.Linear) and self.first.weight.shape == (WIDTH, WIDTH)
        return self.second(self.first(x + self.adapter(x)).tanh())


def run_within(teacher, forward, x):
    from torch.distributed.fsdp import _runtime_utils as steps

    steps._root_pre_forward(teacher, teacher, (x,), {})
    steps._pre_forward(teacher, teacher._handle, steps._pre_forward_unshard, teacher.module, (x,), {})
    return steps._post_forward(teacher, teacher._handle, steps._post_forward_reshard, teacher, None, forward(x))


@needs_2_1
@on_ranks(2)
def test_a_student_shares_its_teachers_frozen_layers(sharding_backend, caplog):
    def script():
        def layers():
            return nn.Linear(WIDTH, WIDTH), nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))

        teacher = seeded(lambda: nn.Sequential(*(Adapted(*layers()) for _ in range(2)), *layers())).requires_grad_(
            False
        )
        student = seeded(
            lambda: nn.Sequential(*(Adapted(each.first, each.second) for each in teacher[:2]), *teacher[2:]), 1
        )
        student.append(seeded(lambda: nn.Linear(WIDTH, WIDTH)))
        policy = wrap.ModuleWrapPolicy({Adapted})
        teacher, student = (
            shard(teacher, auto_wrap_policy=policy),
            shard(student, auto_wrap_policy=policy, use_orig_params=True),
        )
        for lender, borrower in zip(FSDP.fsdp_modules(teacher), FSDP.fsdp_modules(student)):
            borrower.forward = functools.partial(run_within, lender, borrower.forward)
        with torch.no_grad():
            first = vector_loss(teacher, 7, 0)
        train(student, sgd(student), loss=vector_loss)
        caplog.clear()
        with torch.no_grad(), caplog.at_level("DEBUG", "anyshard"):
            last = vector_loss(student, 7, 0)
        assert sum(each.startswith("gather") for each in caplog.messages) <= 6  # each unit of each model once
        return first, last, clip(student, 1), dict(sorted(student.state_dict().items()))

    same_as_stock(script, sharding_backend)


@needs_2_1
@on_ranks(2)
def test_ranks_may_list_their_parameters_in_different_orders():
    fsdp1.install()
    for model in Unsorted(), shard(Unsorted()):
        listed = list(model.parameters())[:: -1 if rank() else 1]
        first, second = (torch.optim.SGD(listed, lr=0.1, momentum=0.9) for _ in range(2))
        model(torch.ones(1, 4, device=device())).sum().backward()
        first.step()
        named, expected = FSDP.full_optim_state_dict(model, first, rank0_only=False), {"z.weight": [1], "a.weight": [5]}
        assert list(momenta(named).items()) == list(expected.items())
        second.load_state_dict(FSDP.scatter_full_optim_state_dict(None if rank() else named, model, optim=second))
        assert momenta(FSDP.optim_state_dict(model, second)) == expected
        assert FSDP.optim_state_dict_to_load(model, second, {"state": named["state"]}).keys() == {"state"}
    with pytest.raises(ShardingError, match="optimizers have different parameters"):
        FSDP.full_optim_state_dict(model, torch.optim.SGD(listed[: 1 + rank()], lr=0.1))


@needs_2_1
@on_ranks(2)
def test_what_is_outside_the_wraps_is_left_alone():
    def script():
        module = seeded(lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)))
        module[1].running_mean.fill_(rank())
        model = shard(module, ignored_modules=[module[1]])
        seen = [[each.device.type for each in model[1].state_dict().values()], module[1].running_mean.clone()]
        seen.append(model.state_dict()["1.weight"].device.type)
        train(model.to(device()), optimizer := sgd(model), loss=vector_loss)
        named = FSDP.full_optim_state_dict(model, optimizer, rank0_only=False)
        grown = nn.ModuleDict({"0": shard(nn.Linear(WIDTH, WIDTH)), "new": nn.Linear(2, 2).to(device())})
        named["state"] = {name: each for name, each in named["state"].items() if name.startswith("0.")}
        named["param_groups"][0]["params"] = list(named["state"])
        groups = FSDP.shard_full_optim_state_dict(named, grown, optim=sgd(grown))["param_groups"]
        seen.append(len([*grown.parameters()]) - len(groups[0]["params"]))
        with FSDP.summon_full_params(empty := shard(nn.Sequential(module[1]), ignored_modules=[module[1]])):
            return [*seen, empty[0].weight.clone()]

    same_as_stock(script)


@needs_2_1
@on_ranks(2)
def test_steps_in_backward_and_evaluation_in_full_precision_are_refused(monkeypatch):
    from torch.distributed.optim import _apply_optimizer_in_backward

    fsdp1.install()
    with pytest.raises(ShardingError, match="_apply_optimizer_in_backward"):
        _apply_optimizer_in_backward(torch.optim.SGD, by_block().parameters(), {"lr": 0.1}, register_hook=False)
    _apply_optimizer_in_backward(torch.optim.SGD, (module := Block()).parameters(), {"lr": 0.1})
    with pytest.raises(ShardingError, match="_apply_optimizer_in_backward"):
        shard(module)
    monkeypatch.setenv("FSDP_USE_FULL_PREC_IN_EVAL", "1")
    with pytest.raises(ShardingError, match="FSDP_USE_FULL_PREC_IN_EVAL"):
        by_block(mixed_precision=fsdp.MixedPrecision(torch.bfloat16))
