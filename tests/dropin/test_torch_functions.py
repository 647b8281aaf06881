"""torch's own functions and wrappers, given a sharded model: the plain result, or a clear error."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel

import anyshard
from anyshard import ShardedModel, ShardingError
from anyshard.dropin import ddp, fsdp1
from anyshard.formats.detect import Hints, open_checkpoint
from parity import TORCH, Block, Net, assert_same_weights, pair, seeded, sgd, token_loss, train_both
from ranks import device, on_ranks, rank, world
from under_ddp import assert_same, plain

both_kinds = pytest.mark.parametrize("parameters", ["local", "global"])
needs_dcp = pytest.mark.skipif(TORCH < (2, 4), reason="these options of get_state_dict came with torch 2.4")


def step(model, optimizer, number):
    optimizer.zero_grad()
    is_plain = type(model) is Net
    for index in range(world()) if is_plain else [rank()]:
        (token_loss(model, number, index) / (world() if is_plain else 1)).backward()
    optimizer.step()


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-3)


@needs_dcp
@both_kinds
@on_ranks(2)
def test_an_optimizer_whose_methods_torch_has_patched_loads_its_state(parameters):
    from torch.distributed.checkpoint.state_dict import _patch_optimizer_state_dict

    model, twin = pair(parameters=parameters)
    first, second, plain_one = adam(model), adam(model), adam(twin)
    for optimizer in first, second:
        _patch_optimizer_state_dict(model, optimizers=optimizer)
    step(model, first, 0)
    second.load_state_dict(first.state_dict())
    step(model, second, 1)
    for number in range(2):
        step(twin, plain_one, number)
    assert_same_weights(model, twin)


@pytest.mark.core
@both_kinds
@on_ranks(2)
def test_torchs_wrappers_refuse_a_sharded_model_and_summoning_works(parameters):
    model, twin = pair(parameters=parameters)
    for wrapper in [FullyShardedDataParallel] + [nn.parallel.DistributedDataParallel] * (parameters == "local"):
        with pytest.raises(ShardingError, match=f"sharded.*Drop {wrapper.__name__}"):
            wrapper(model)
    with FullyShardedDataParallel.summon_full_params(model):
        assert_same(plain(dict(model.named_parameters())), plain(dict(twin.named_parameters())), 0, "summoned")
        for each in model, twin:
            each.blocks[1].up.weight.data.mul_(2)
    assert inspect.signature(model.forward) == inspect.signature(twin.forward)
    train_both(model, twin)


@pytest.mark.skipif(TORCH < (2, 1), reason="assign came with torch 2.1")
@both_kinds
@on_ranks(2)
def test_assign_keeps_the_parameters_and_refuses_another_dtype(parameters):
    model, twin = pair(parameters=parameters)[0], seeded(Net, 5).to(device())
    optimizers = sgd(model), sgd(twin)
    with pytest.raises(ShardingError, match=r"assign=True would make .* a torch\.float64"):
        model.load_state_dict(seeded(Net).double().state_dict(), assign=True)
    model.load_state_dict(twin.state_dict(), assign=True)
    for number in range(2):
        for each, optimizer in zip((model, twin), optimizers):
            step(each, optimizer, number)
    assert_same_weights(model, twin)


@pytest.mark.skipif(TORCH < (2, 1), reason="assign came with torch 2.1")
@on_ranks(2)
def test_assign_on_a_child_copies_and_on_a_copy_assigns():
    child, other = anyshard.shard(seeded(Net)).module.blocks[0].up, seeded(Net, 5).to(device()).blocks[0].up
    weight, pickled = child.weight, pickle.dumps(child)
    assert b"anyshard" not in pickled
    for each in copy.deepcopy(child), pickle.loads(pickled):
        each.load_state_dict(copy.deepcopy(other).double().state_dict(), assign=True)
        assert type(each.weight) is nn.Parameter and each.weight.dtype == torch.float64
    with pytest.raises(ShardingError, match=r"assign=True would make 'weight' a torch\.float64"):
        child.load_state_dict(copy.deepcopy(other).double().state_dict(), assign=True)
    child.load_state_dict(other.state_dict(), assign=True)
    assert child.weight is weight and torch.equal(weight, other.weight)


@both_kinds
@on_ranks(2)
def test_saved_keys_have_no_part_from_a_wrapper(parameters, tmp_path):
    module = seeded(Net)
    module.blocks[0] = checkpoint_wrapper(module.blocks[0])
    if TORCH >= (2, 1):
        module.blocks[1] = torch.compile(module.blocks[1], backend="eager")
    model, other = ShardedModel(module, parameters=parameters), ShardedModel(seeded(Net, 1), parameters=parameters)
    model.save(tmp_path / "wrapped", sgd(model))
    assert open_checkpoint(tmp_path / "wrapped", Hints()).tensors.keys() == Net().state_dict().keys()
    other.load(tmp_path / "wrapped", sgd(other))
    assert_same_weights(other, seeded(Net))
    other.save(tmp_path / "plain", sgd(other))
    model.load(tmp_path / "plain", sgd(model))


def through_fully_shard(module):
    from anyshard.dropin.fsdp2 import fully_shard

    for each in *module.blocks, module:
        fully_shard(each)
    return module


WAYS_IN = {
    "local": lambda module: ShardedModel(module, parameters="local"),
    "global": lambda module: ShardedModel(module, parameters="global"),
    "ddp": lambda module: ddp.DistributedDataParallel(module.to(device())),
    "fsdp1": lambda module: fsdp1.FullyShardedDataParallel(
        module, auto_wrap_policy=lambda module, recurse, **_: recurse or isinstance(module, Block)
    ),
    "fsdp2": through_fully_shard,
}


@needs_dcp
@pytest.mark.parametrize("way", WAYS_IN)
@on_ranks(2)
def test_compiling_the_model_compiles_its_units(way):
    graphs = []

    def backend(graph, inputs):
        graphs.append([node.target for node in graph.graph.nodes])
        return graph.forward

    model, twin = WAYS_IN[way](seeded(Net)), seeded(Net).to(device())
    compiled, optimizers = torch.compile(model, backend=backend), (sgd(model), sgd(twin))
    for number in range(3):
        for each, optimizer in zip((compiled, twin), optimizers):
            step(each, optimizer, number)
    assert any("norm" in str(graph) and "sigmoid" in str(graph) for graph in graphs) and len(graphs) < 12
    assert_same(plain(list(model.state_dict().values())), plain(list(twin.state_dict().values())), 1e-5, way)


@needs_dcp
@pytest.mark.parametrize("way", WAYS_IN)
@on_ranks(3)
def test_the_distributed_checkpoint_api_keeps_all_of_a_run(way, tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as api

    def get(model, optimizer, **options):
        return dict(zip(names, api.get_state_dict(model, optimizer, options=api.StateDictOptions(**options))))

    def resumed(state=None, **options):
        optimizer = adam(model := WAYS_IN[way](seeded(Net, 3)))
        if state is None:
            dcp.load(state := get(model, optimizer, **options), checkpoint_id=tmp_path / "run")
        api.set_state_dict(model, optimizer, **state, options=api.StateDictOptions(**options))
        step(model, optimizer, 1)
        return plain(get(model, optimizer, full_state_dict=True)["model_state_dict"])

    names = "model_state_dict", "optim_state_dict"
    model, twin = WAYS_IN[way](seeded(Net)), seeded(Net).to(device())
    optimizer, twins = adam(model), adam(twin)
    step(model, optimizer, 0)
    step(twin, twins, 0)
    assert_same(plain(get(model, optimizer, full_state_dict=True)), plain(get(twin, twins)), 1e-5, "whole")
    step(twin, twins, 1)
    expected, first = plain(twin.state_dict()), get(model, optimizer, full_state_dict=True, cpu_offload=True)
    assert bool(first["model_state_dict"]) == (rank() == 0)
    assert_same(resumed(first, full_state_dict=True, broadcast_from_rank0=True), expected, 1e-5, "from rank 0")
    dcp.save(get(model, optimizer, flatten_optimizer_state_dict=True), checkpoint_id=tmp_path / "run")
    assert_same(resumed(flatten_optimizer_state_dict=True), expected, 1e-5, "flattened")
    hosts = torch.distributed.new_group(backend="gloo")
    saving = dcp.async_save(get(model, optimizer), checkpoint_id=tmp_path / "run", process_group=hosts)
    step(model, optimizer, 7)  # it must not reach the save
    saving.result()
    assert_same(resumed(), expected, 1e-5, "saved in the background")
    pieces = dcp.FileSystemReader(tmp_path / "run").read_metadata().storage_data
    assert len({each.relative_path for key, each in pieces.items() if key.fqn.endswith("exp_avg")}) == world()


@needs_dcp
@on_ranks(2)
def test_one_ranks_pieces_are_refused_by_the_distributed_checkpoint_api(tmp_path):
    import torch.distributed.checkpoint as dcp

    model, _ = pair(parameters="local")
    step(model, optimizer := adam(model), 0)
    with pytest.raises(ShardingError, match=r"one rank's pieces.*get_state_dict"):
        dcp.save({"optimizer": optimizer.state_dict()}, checkpoint_id=tmp_path)


@needs_dcp
@pytest.mark.parametrize("way", ["local", "global"])
@on_ranks(2)
def test_ranks_that_choose_different_saves_load_nothing(way, tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    model = WAYS_IN[way](seeded(Net))
    for name in "01":
        dcp.save(get_model_state_dict(model), checkpoint_id=tmp_path / name)
    with pytest.raises(ShardingError, match="one save on rank 0 and another on rank 1"):
        dcp.load(get_model_state_dict(model), checkpoint_id=tmp_path / str(rank()))


@needs_dcp
@on_ranks(2)
def test_whole_state_of_mixed_wrappers_and_on_one_rank():
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, get_optimizer_state_dict

    options = StateDictOptions(full_state_dict=True)
    parent = nn.ModuleList(WAYS_IN[way](seeded(Net)) for way in ("fsdp1", "ddp"))
    twin = nn.ModuleList([seeded(Net), seeded(Net)])
    assert_same(plain(get_model_state_dict(parent, options=options)), plain(twin.state_dict()), 0, "both")
    if rank() == 0:
        assert_same(plain(get_model_state_dict(parent[1], options=options)), plain(twin[1].state_dict()), 0, "alone")
    pairs = [(each, adam(each)) for each in (parent[1], twin[1].to(device()))]
    for model, optimizer in pairs:
        step(model, optimizer, 0)
    if rank() == 0:
        options.cpu_offload = True
        ours, expected = (plain(get_optimizer_state_dict(*each, options=options)) for each in pairs)
        assert_same(ours, expected, 1e-5, "the optimizer's, alone")
    torch.distributed.barrier()


@on_ranks(2)
def test_a_ddp_constructor_from_before_the_first_model_does_not_take_it():
    stock = inspect.unwrap(nn.parallel.DistributedDataParallel.__init__)
    with pytest.raises(ShardingError, match="shard the model before the line"):
        stock(object.__new__(nn.parallel.DistributedDataParallel), anyshard.shard(Net()).module)
