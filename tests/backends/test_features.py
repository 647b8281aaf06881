"""Every feature on every backend, against what the backend declares. The compatibility page is made from this.

A case trains beside the plain model, and returns whether the feature took effect (None: this device cannot show it).
"""

import functools
import platform

import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyshard
from anyshard import ShardedModel, ShardingError
from anyshard.backends.features import FEATURES, support_of
from anyshard.backends.registry import BUILT_IN, available
from compat.records import agree
from declarations import declared
from parity import (
    BACKENDS,
    TORCH,
    Block,
    Net,
    assert_same_gradients,
    assert_same_weights,
    backward_both,
    gathered_bytes,
    held,
    pair,
    seeded,
    sgd,
    token_loss,
    train_both,
    vector_loss,
    vectors,
)
from ranks import TIMEOUT, device, rank, run_on_ranks, world

pytestmark = [pytest.mark.core, pytest.mark.unforked]

BF16_TOLERANCE = 2e-2


def two_blocks():
    return Net(depth=2)


def trained(make=two_blocks, loss=token_loss, tolerance=1e-5, watch=None, steps=1, **options):
    model, plain = pair(make, **options)
    if watch is not None:
        watch(model)
    train_both(model, plain, loss, steps=range(steps), tolerance=tolerance, with_buffers="buffer_dtype" not in options)
    return model


def share(model):
    """The part of the parameters that this rank holds, to the nearest quarter."""
    total = sum(slot.numel for bucket in model.plan.buckets() for slot in bucket.slots)
    return round(4 * held(model) / total) / 4


def kept_after_forward(**options):
    model, plain = pair(two_blocks, **options)
    kept = []

    def loss(each, step, index):
        value = token_loss(each, step, index)
        kept.append(gathered_bytes(model))
        return value

    train_both(model, plain, loss, steps=[0])
    return kept[0]


def case_full(backend):
    return share(trained(backend=backend, strategy="full")) == 0.5


def case_grad_op(backend):
    return kept_after_forward(backend=backend, strategy="grad_op") > kept_after_forward(backend=backend)


def case_hybrid(backend):
    return share(trained(backend=backend, strategy="hybrid", shard_size=2)) == 0.5


def case_none(backend):
    return share(trained(backend=backend, strategy="none")) == 1


def case_param_dtype(backend):
    seen = set()

    def watch(model):
        model.blocks[0].up.register_forward_hook(lambda layer, args, output: seen.add(layer.weight.dtype))

    trained(backend=backend, param_dtype="bf16", tolerance=BF16_TOLERANCE, watch=watch)
    return seen == {torch.bfloat16}


def case_reduce_dtype(backend):
    model, plain = pair(two_blocks, backend=backend, reduce_dtype="bf16")
    backward_both(model, plain)
    assert_same_gradients(model, plain, BF16_TOLERANCE)
    return all(torch.equal(piece.grad, piece.grad.bfloat16().float()) for piece in model.parameters())


def case_buffer_dtype(backend):
    return trained(backend=backend, buffer_dtype="bf16", tolerance=BF16_TOLERANCE).shift.dtype == torch.bfloat16


def case_cast_inputs(backend):
    model = trained(backend=backend, param_dtype="bf16", cast_inputs="units", tolerance=BF16_TOLERANCE)
    return model.blocks[0](vectors()).dtype == torch.bfloat16


def case_frozen(backend):
    def partly_frozen():
        net = two_blocks()
        net.blocks[1].requires_grad_(False)
        return net

    block = trained(partly_frozen, backend=backend, frozen="replicate").blocks[1]
    return [piece.shape for piece in block.parameters()] == [whole.shape for whole in Block().parameters()]


def case_exclude(backend):
    return trained(backend=backend, exclude=["embed"]).embed.weight.shape == two_blocks().embed.weight.shape


class Stepper(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Block(), Block()

    def learn(self, batch, weight):
        for block in (self.first, self.second):
            (weight * block(batch).square().mean()).backward()


def case_roots(backend):
    model, plain = pair(Stepper, backend=backend, roots=["first", "second"])
    model.learn(vectors(0, rank()), 1)
    for index in range(world()):
        plain.learn(vectors(0, index), 1 / world())
    assert_same_gradients(model, plain)
    return all(unit.is_root for unit in model.plan.units)


class Featured(Block):
    def features(self, x):
        return self(x) @ self.up.weight.T


def case_methods(backend):
    def loss(model, step, index):
        return model.blocks[0].features(vectors(step, index)).square().mean()

    trained(lambda: Net(Featured, depth=2), loss, backend=backend, methods=["blocks.0.features"])
    return True  # on a piece of the weight, the product would have failed


def case_find_unused_parameters(backend):
    def with_spare():
        net = two_blocks()
        net.spare = nn.Parameter(torch.ones(3))
        return net

    model, plain = pair(with_spare, backend=backend, find_unused_parameters=True)
    backward_both(model, plain)
    assert_same_gradients(model, plain)
    return model.spare.grad is None


def case_init(backend):
    @torch.no_grad()
    def fill(module):
        for weight in module.parameters(recurse=False):
            weight.copy_(torch.arange(weight.numel()).sin().view(weight.shape) / 2)

    model = ShardedModel(nn.Sequential(Block(), Block()).to("meta"), backend=backend, init=fill)
    train_both(model, nn.Sequential(Block(), Block()).apply(fill).to(device()), vector_loss, steps=[0])
    return not any(piece.is_meta for piece in model.parameters())


def case_offload(backend):
    model = trained(backend=backend, offload=True, steps=2)  # the second shows whether updates reach the shard
    return None if device().type == "cpu" else not any(piece.is_cuda for piece in model.parameters())


def case_prefetch(backend):
    seen = []

    def watch(model):
        def on_forward(layer, args, output):
            output.register_hook(lambda gradient: seen.append(gathered_bytes(model)))

        model.blocks[1].up.register_forward_hook(on_forward)

    for prefetch in (None, "pre"):
        trained(backend=backend, prefetch=prefetch, watch=watch)
    return seen[0] < seen[1]


def case_limit_all_gathers(backend):
    trained(backend=backend, limit_all_gathers=False)


def case_reshard_root(backend):
    return kept_after_forward(backend=backend, reshard_root=True) < kept_after_forward(backend=backend)


def trains_with_its_neighbour_only(**options):
    model, plain = ShardedModel(seeded(two_blocks), **options), seeded(two_blocks).to(device())
    token_loss(model, 0, rank()).backward()
    for index in (rank(), rank() ^ 1):
        (token_loss(plain, 0, index) / 2).backward()
    for each in (model, plain):
        sgd(each).step()
    assert_same_weights(model, plain)
    return model.plan.world_size == 2


def case_process_group(backend):
    groups = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    return trains_with_its_neighbour_only(backend=backend, process_group=groups[rank() // 2])


class Axis:
    """What is passed where torch has no public mesh."""

    ndim = 1

    def __init__(self):
        self.device_type = device().type

    def get_group(self, mesh_dim=None):
        return dist.group.WORLD


def case_mesh(backend):
    if TORCH < (2, 2):
        return trains_with_its_neighbour_only(backend=backend, mesh=Axis())
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh(device().type, (2, 2), mesh_dim_names=("other", "dp"))
    return trains_with_its_neighbour_only(backend=backend, mesh=mesh["dp"])


def case_compile(backend):
    graphs = []

    def compiler(graph, examples):
        graphs.append(graph)
        return graph.forward

    trained(backend=backend, compile={"backend": compiler})
    return bool(graphs)


def case_parameters(backend):
    model = trained(backend=backend, parameters="global", steps=2)
    return [each.shape for each in model.parameters()] == [each.shape for each in two_blocks().parameters()]


def case_memory_budget(backend):
    options = {"backend": backend, "parameters": "global"}
    return kept_after_forward(memory_budget="1GiB", **options) > kept_after_forward(**options)


def recomputes(backend, kind):
    runs = []

    def watch(model):
        model.blocks[0].norm.register_forward_hook(lambda *_: runs.append(1))

    trained(backend=backend, activation_checkpointing=kind, watch=watch)
    return len(runs) == 2


def case_full_checkpointing(backend):
    return recomputes(backend, "full")


def case_selective_checkpointing(backend):
    return recomputes(backend, "selective")


def ranks_for(feature):
    return 4 if feature in ("hybrid", "process_group", "mesh") else 2


def observe(backend, feature):
    try:
        effect = globals()[f"case_{feature}"](backend)
    except ShardingError as error:
        reason = support_of(BUILT_IN[backend], feature).reason
        if not reason or reason not in str(error):
            raise
        return "refused"
    return {True: "effective", False: "ineffective", None: "trained"}[effect]


def observe_on_ranks(count, cells):
    results = run_on_ranks(count, lambda: {cell: observe(*cell) for cell in cells}, timeout=TIMEOUT + 5 * len(cells))
    assert all(result == results[0] for result in results)
    return results[0]


@functools.cache
def observe_together(count):
    """One fork serves many cases. Gives their results, or why there are none."""
    cells = [(backend, feature) for backend in BUILT_IN for feature in FEATURES if ranks_for(feature) == count]
    try:
        return observe_on_ranks(count, cells)
    except (pytest.fail.Exception, AssertionError) as failure:
        return str(failure)


def test_every_backend_of_this_release_is_installed(request, record_property):
    on_gpu = request.config.getoption("--device") == "cuda"
    record_property("torch", torch.__version__)
    record_property("python", platform.python_version())
    record_property("package", anyshard.__file__)
    record_property("device", run_on_ranks(1, lambda: torch.cuda.get_device_name())[0] if on_gpu else "CPU")
    assert sorted(available()) == sorted(BACKENDS)


@pytest.mark.parametrize("count", [2, 4])
def test_features_follow_one_another_in_one_process(count):
    results = observe_together(count)
    assert isinstance(results, dict), results


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("name", BUILT_IN)
def test_the_result_is_what_the_backend_declares(name, feature, record_property):
    record_property(f"declared {name} {feature}", declared(name, feature))
    results = observe_together(ranks_for(feature))
    if not isinstance(results, dict):  # alone, so that only the case at fault fails
        results = observe_on_ranks(ranks_for(feature), [(name, feature)])
    record_property(f"observed {name} {feature}", results[name, feature])
    assert agree(declared(name, feature), results[name, feature])
