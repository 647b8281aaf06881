"""Random models, trained and saved by the real backends as legacy trainers do it.

Each gradient is a fixed whole number per element and Adam's betas are one half, so that the unsharded twin's state
is the same bit for bit, however the sums are ordered.
"""

import contextlib
import functools
import random

import torch
import torch.distributed as dist
from fairscale.nn import FullyShardedDataParallel
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as Fsdp1
from torch.distributed.fsdp import ShardingStrategy, StateDictType

from anyshard.formats.foreign.sections import unwrapped
from anyshard.versions import cpu
from anyshard.versions.fsdp2 import PACKAGE
from parity import TORCH
from ranks import device, on_gpu, rank, run_on_ranks, world

SHAPES = [(1,), (5,), (5,), (3, 5), (5, 3), (5, 3), (7, 2), (2, 3, 3), (13,)]


class Node(nn.Module):
    def __init__(self, dice, depth):
        super().__init__()
        self.is_unit, self.slopes = depth == 0 or dice.random() < 0.6, {}
        for name in dice.sample(["weight", "bias", "gain"], dice.randint(1, 3)):
            # FSDP1 in torch 1.13 cannot save a unit of which a rank has nothing.
            shape = dice.choice(SHAPES[3:] if TORCH < (2, 0) and not self.slopes else SHAPES)
            self.register_parameter(name, nn.Parameter(torch.randn(shape)))
            self.slopes[name] = torch.randint(1, 999, getattr(self, name).shape) * 12.0
        if dice.random() < 0.4:
            self.register_buffer("count", torch.randn(dice.choice(SHAPES)))
        for name in ["stem", "body", "head"][: dice.randint(2 * (depth == 0), 3) if depth < 2 else 0]:
            self.add_module(name, Node(dice, depth + 1))

    def forward(self, x):
        for child in self.children():
            x = child(x)
        return x + sum((getattr(self, name) * slope.to(x)).sum() for name, slope in self.slopes.items())


def build(seed):
    """It has a tie, and a frozen unit."""
    torch.manual_seed(seed)
    dice = random.Random(seed)
    root = Node(dice, 0)
    root.twin = Node(dice, 2)
    first = next(iter(root.slopes))
    root.twin.is_unit, root.twin.tied, root.twin.slopes["tied"] = False, getattr(root, first), root.slopes[first]
    root.frozen = Node(dice, 2).requires_grad_(False)
    root.frozen.is_unit = True
    return root


def units_of(model):
    return [name for name, module in model.named_modules() if name and module.is_unit]


def shuffled_groups(seed):
    names = [name for name, parameter in build(seed).named_parameters() if parameter.requires_grad]
    random.Random(seed).shuffle(names)
    return [names[::2], names[1::2]]


def train(model, groups=None):
    parameters = {unwrapped(name): parameter for name, parameter in model.named_parameters()}
    listed = [{"params": [parameters[name] for name in group]} for group in groups] if groups else model.parameters()
    optimizer = torch.optim.Adam(listed, lr=0, betas=(0.5, 0.5))
    model(torch.zeros(1, requires_grad=True, device=device())).sum().backward()
    optimizer.step()
    return optimizer


@functools.cache
def truth(seed):
    """In a process of its own: after a backward, a CUDA build of torch cannot run another in a fork."""
    return run_on_ranks(1, _truth, seed)[0]


def _truth(seed):
    model = build(seed).to(device())
    state = train(model).state
    tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        tensors.update({f"optim/{name}/{key}": value for key, value in state.get(parameter, {}).items()})
    return tensors


def fairscale(module, **options):
    return FullyShardedDataParallel(module, compute_device=device(), **options)


def on_cpu(adaptation, *arguments):
    """A GPU needs no help to run a backend."""
    return contextlib.nullcontext() if on_gpu() else adaptation(*arguments)


def wrapped(module, wrap):
    for name, child in module.named_children():
        setattr(module, name, wrapped(child, wrap))
    return wrap(module) if module.is_unit else module


def pair_of_neighbours():
    return [dist.new_group([first, first + 1]) for first in range(0, world(), 2)][rank() // 2]


def mesh_of(hybrid):
    from torch.distributed.device_mesh import init_device_mesh

    shape, names = ((world() // 2, 2), ("replicate", "shard")) if hybrid else ((world(),), ("shard",))
    return init_device_mesh(device().type, shape, mesh_dim_names=names)


def fairscale_shards(seed, folder, flatten=True, metadata="shard_metadata", off_gpu=False, hybrid=False):
    group = pair_of_neighbours() if hybrid else None
    options = {"process_group": group, "process_group_reduce_scatter": group} if hybrid else {}
    with on_cpu(cpu.for_stock_fairscale):
        model = wrapped(build(seed).to(device()), lambda unit: fairscale(unit, flatten_parameters=flatten, **options))
        optimizer = train(model, None if flatten else shuffled_groups(seed))
        weights = model.local_state_dict()
    weights = {name: tensor.clone() for name, tensor in weights.items()} if off_gpu else weights
    saved = {"model": weights, "last_optimizer_state": optimizer.state_dict()}
    saved.update({metadata: model.local_metadata_dict()} if metadata else {})
    torch.save(saved, folder / f"checkpoint_1_2-model_part-0-shard{rank()}.pt")


@contextlib.contextmanager
def copying_to_cpu():
    """Gathering optimizer state counts on `.cpu()` making a copy, as it does from a GPU."""
    torch.Tensor.cpu = torch.Tensor.clone
    yield
    del torch.Tensor.cpu


def fairscale_consolidated(seed, folder, metadata=False):
    with on_cpu(cpu.for_stock_fairscale), on_cpu(copying_to_cpu):
        model = wrapped(build(seed).to(device()), fairscale)
        optimizer = train(model)
        saved = {"model": model.state_dict(), "last_optimizer_state": model.gather_full_optim_state_dict(optimizer)}
    saved.update({"fsdp_metadata": model.local_metadata_dict()} if metadata else {})
    if rank() == 0:
        torch.save(saved, folder / "checkpoint_last.pt")


def fsdp1_state(seed, kind, original, hybrid=False):
    options = {"use_orig_params": True} if original else {}
    options.update({"device_id": device()} if TORCH >= (2, 1) else {})
    if hybrid:
        options.update(device_mesh=mesh_of(hybrid), sharding_strategy=ShardingStrategy.HYBRID_SHARD)
    with on_cpu(cpu.for_fsdp1, False):
        model = wrapped(build(seed).to(device()), lambda unit: Fsdp1(unit, **options))
        optimizer = train(model, shuffled_groups(seed) if original else None)
        with Fsdp1.state_dict_type(model, kind):
            return model.state_dict(), optimizer.state_dict()


def fsdp1_local(seed, folder, original):
    weights, optimizer = fsdp1_state(seed, StateDictType.LOCAL_STATE_DICT, original)
    torch.save({"model": weights, "optimizer": optimizer, "iteration": 1}, folder / f"model_final.rank_{rank()}.pth")


def save_as_verl(folder, weights, optimizer):
    for kind, value in (("model", weights), ("optim", optimizer), ("extra_state", {"rng": rank()})):
        torch.save(value, folder / f"{kind}_world_size_{world()}_rank_{rank()}.pt")


def fsdp1_sharded(seed, folder, original, hybrid=False):
    save_as_verl(folder, *fsdp1_state(seed, StateDictType.SHARDED_STATE_DICT, original, hybrid))


def all_reduce_that_can_average(tensor, op, group):
    dist.all_reduce(tensor, group=group)
    tensor.div_(group.size() if op == dist.ReduceOp.AVG else 1)


def fsdp2(seed, folder, hybrid=False, distributed=False, flatten=False):
    from torch.distributed._composable.fsdp import fully_shard

    mesh = mesh_of(hybrid)
    if hybrid and TORCH < (2, 8):  # gloo cannot, and only hand-written hybrid sharding asks it to
        cpu._DIST.all_reduce = all_reduce_that_can_average
    with on_cpu(cpu.for_fsdp2, PACKAGE, False):
        model = wrapped(build(seed).to(device()), lambda unit: fully_shard(unit, mesh=mesh))
        optimizer = train(model, shuffled_groups(seed))
    if not distributed:
        save_as_verl(folder, model.state_dict(), optimizer.state_dict())
        return
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

    weights, state = get_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=flatten))
    dcp.save(
        {**weights, "optimizer": state} if flatten else {"app": {"model": weights, "optim": state}},
        checkpoint_id=folder,
    )
