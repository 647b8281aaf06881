import copy
import warnings

import pytest
import torch
from torch import nn

from anyshard import ShardingError
from anyshard.dropin.fairscale import FullyShardedDataParallel as FSDP
from anyshard.dropin.fairscale import (
    ShardedGradScaler,
    TrainingState,
    auto_wrap,
    auto_wrap_bn,
    checkpoint_wrapper,
    enable_wrap,
    wrap,
)
from parity import (
    WIDTH,
    Block,
    Net,
    assert_close,
    assert_same_gradients,
    assert_same_weights,
    backward_both,
    seeded,
    sgd,
    token_loss,
    tokens,
    train_both,
    vector_loss,
    vectors,
)
from ranks import device, from_all, on_ranks, rank, world


def nested(block=Block, cls=FSDP, **arguments):
    """Wrapped layer by layer, as fairscale's users do it, with the plain twin. Rank 0's weights must win."""
    with enable_wrap(wrapper_cls=cls, **arguments):
        model = wrap(seeded(lambda: Net(lambda: wrap(block())), rank()))
    return model, seeded(Net).to(device())


@on_ranks(3)
def test_nested_wraps_train_accumulate_and_clip(backend):
    model, plain = nested(backend=backend)
    assert model.to(device()) is model
    assert model.backend == backend
    assert [unit.name for unit in model.plan.units] == ["", "blocks.0", "blocks.1", "blocks.2"]
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in plain.named_parameters()]
    assert type(model.module.module) is Net
    assert model.module.shift is model.shift
    assert sum(isinstance(module, FSDP) for module in model.modules()) == 4
    assert sum(isinstance(module, Block) for module in model.modules()) == 3
    train_both(model, plain)
    with model.no_sync():
        backward_both(model, plain, 2)
    backward_both(model, plain, 3)
    assert_close(model.clip_grad_norm_(0.1), nn.utils.clip_grad_norm_(plain.parameters(), 0.1))
    assert_same_gradients(model, plain)
    with pytest.raises(ShardingError, match="outermost"):
        model.blocks[0].clip_grad_norm_(1)


@on_ranks(3)
def test_no_rank_holds_the_layers_that_are_wrapped_already():
    def held(modules):
        return sum(parameter.numel() for module in modules for parameter in module.parameters())

    layers = [FSDP(seeded(Block, index)) for index in range(3)]
    plain = nn.Sequential(*(seeded(Block, index) for index in range(3))).to(device())
    assert held(layers) < 0.4 * held(plain)
    optimizer = sgd(nn.Sequential(*layers))  # before the outer wrap
    for parameter in (*layers[1].parameters(), *plain[1].parameters()):
        parameter.data.mul_(2)
    model = FSDP(FSDP(nn.Sequential(*layers)))
    assert len(model) == 3
    assert model[1] is layers[1]
    train_both(model, plain, vector_loss, optimizers=(optimizer, sgd(plain)))


@on_ranks(2)
def test_parameters_are_pieces_before_the_first_forward():
    model, plain = nested()
    optimizers = [torch.optim.Adagrad(each.parameters()) for each in (model, plain)]  # it makes its state at once
    train_both(model, plain, optimizers=optimizers)


@on_ranks(2)
def test_a_tie_between_wraps_waits_for_the_outer_one():
    net, plain = seeded(Net), seeded(Net).to(device())
    net.embed, net.head = FSDP(net.embed), FSDP(net.head)
    net.blocks = FSDP(net.blocks)  # never called
    train_both(FSDP(net), plain)
    other = Net()
    embed, head = FSDP(other.embed), FSDP(other.head)
    with pytest.raises(ShardingError, match="'weight' is tied to a parameter of another wrap"):
        head(embed(tokens()))


@on_ranks(3)
def test_summon_and_apply_see_whole_weights():
    model, plain = nested()

    def edit(each):
        with torch.no_grad():
            each.blocks[1].up.weight[2] += 1

    with model.summon_full_params(volatile=True):
        model.assert_state(TrainingState.SUMMON_FULL_PARAMS)
        if rank() == 1:
            assert_close(dict(model.named_parameters()), dict(plain.named_parameters()))
        edit(model)
    assert_same_weights(model, plain)
    with model.blocks[1].summon_full_params():
        edit(model)
    edit(plain)
    assert_same_weights(model, plain)
    for each in (model, plain):
        each.apply(lambda module: nn.init.eye_(module.weight) if isinstance(module, nn.Linear) else None)
    assert_same_weights(model, plain)


class Subclass(FSDP):
    """As fairseq's: a keyword of its own, and a state dict that only rank 0 keeps."""

    def __init__(self, *args, label, **kwargs):
        super().__init__(*args, **kwargs)
        self.label, self.calls = label, 0

    def forward(self, *args):
        self.calls += 1
        return super().forward(*args)

    def state_dict(self, destination=None, prefix="", keep_vars=False):
        if self.rank == 0:
            return super().state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        super().state_dict()
        return destination or {}


@on_ranks(2)
def test_a_subclass_keeps_its_behaviour_in_inner_wraps():
    model, plain = nested(cls=Subclass, label="mine", state_dict_device="cpu")
    backward_both(model, plain)
    assert (model.blocks[2].label, model.blocks[2].calls) == ("mine", 1)
    assert_close(dict(model.state_dict()), {} if rank() else dict(plain.state_dict()))
    # As fairseq and metaseq compute the norm.
    assert all(parameter._is_sharded for parameter in model.parameters())
    local = sum(parameter.grad.square().sum().item() for parameter in model.parameters())
    assert sum(from_all(local)) == pytest.approx(sum(p.grad.square().sum().item() for p in plain.parameters()))


@on_ranks(2)
def test_a_plain_container_saves_and_loads_its_wrapped_children():
    model, plain = nested()
    container, twin = nn.ModuleDict({"a": model}), nn.ModuleDict({"a": seeded(Net, 5)})
    assert_same_weights(container, nn.ModuleDict({"a": plain}))
    container.load_state_dict(twin.state_dict())
    assert_same_weights(container, twin)
    assert not container.eval()["a"].blocks[0].training
    alone, _ = nested(state_dict_on_rank_0_only=True)
    assert bool(alone.state_dict()) == (rank() == 0)


@on_ranks(2)
def test_a_new_dtype_after_wrapping_shards_afresh():
    model, plain = nested()
    optimizers = sgd(model), sgd(plain)
    train_both(model.double(), plain.double(), optimizers=optimizers)


@on_ranks(2)
def test_mixed_precision_casts_inputs_and_buffers_but_not_batch_norms():
    def make():
        net = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 3))
        net.register_buffer("table", torch.ones(2))
        return net

    net, plain = auto_wrap_bn(seeded(make)), seeded(make).to(device())
    assert isinstance(net[1], FSDP)
    arguments = {"mixed_precision": True, "compute_dtype": torch.bfloat16, "fp32_reduce_scatter": True}
    model = FSDP(net, cpu_offload=True, **arguments)
    assert model(vectors()).dtype == model.table.dtype == torch.bfloat16
    assert model.state_dict()["table"].dtype == net[1].running_mean.dtype == torch.float32
    backward_both(model, plain, loss=vector_loss)
    assert_same_gradients(model, plain, 3e-2)


@pytest.mark.parametrize("order", ["inside", "outside"])
@on_ranks(2)
def test_checkpoint_wrapper_recomputes_inside_and_outside_a_wrap(order):
    runs = []

    def block():
        plain = Block()
        plain.up.register_forward_hook(lambda *_: runs.append(torch.is_grad_enabled()))
        return FSDP(checkpoint_wrapper(plain, True)) if order == "inside" else checkpoint_wrapper(FSDP(plain))

    train_both(FSDP(seeded(lambda: Net(block))), seeded(Net).to(device()))
    assert runs == ([False] * 3 + [True] * 3) * 2


@on_ranks(1)
def test_checkpoint_wrapper_keeps_keywords_dropout_statistics_and_copies():
    class Layer(nn.Sequential):
        def forward(self, x, *, gain):
            return {"x": super().forward(x) * gain, "note": ("text", None)}

    plain = Layer(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
    wrapped = copy.deepcopy(checkpoint_wrapper(copy.deepcopy(plain), offload_to_cpu=True))
    for each in (plain, wrapped):
        result = each(seeded(lambda: torch.randn(8, 3)), gain=2)
        assert result["note"] == ("text", None)
        result["x"].square().sum().backward()
    assert_close(wrapped.state_dict(), plain.state_dict())
    assert_close([p.grad for p in wrapped.parameters()], [p.grad for p in plain.parameters()])


@on_ranks(2)
def test_an_overflow_on_one_rank_skips_the_step_on_all():
    scaler, (model, plain) = ShardedGradScaler(init_scale=8.0), nested()
    optimizer, twin = sgd(model), sgd(plain)
    for overflows in (True, False):
        optimizer.zero_grad()
        scaler.scale(token_loss(model, 0, rank())).backward()
        if overflows and rank() == 1:
            next(p for p in model.parameters() if p.numel()).grad.fill_(float("inf"))
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 4
    sum(token_loss(plain, 0, index) / world() for index in range(world())).backward()
    twin.step()
    assert_same_weights(model, plain)


@on_ranks(2)
def test_a_refused_outer_wrap_leaves_the_weights():
    net, plain = seeded(lambda: Net(lambda: FSDP(Block()))), seeded(Net)
    with pytest.raises(ShardingError, match=r"the model and of 'blocks\.0' differ in mixed_precision"):
        FSDP(net, mixed_precision=True)
    with pytest.raises(ShardingError, match="backend_options"):
        FSDP(net, backend_options={"nonsense": 1})
    assert_same_weights(net, plain)
    assert len(net.blocks[0].plan.units) == 1  # it is an outermost wrap again
    train_both(FSDP(net), plain.to(device()))


@on_ranks(2)
def test_what_is_not_covered_is_refused_by_name():
    for name in ("no_broadcast_optim_state", "force_input_to_fp32", "move_grads_to_cpu"):
        with pytest.raises(ShardingError, match=name):
            FSDP(Block(), **{name: 2})
    with pytest.raises(ShardingError, match="'flatten_parameter'"):
        FSDP(Block(), flatten_parameter=True)
    with pytest.raises(ShardingError, match="single_rank_pg"):
        auto_wrap_bn(Block(), single_rank_pg=True)
    model = FSDP(Block())
    with pytest.raises(ShardingError, match="append_shared_param"):
        model.append_shared_param(nn.Parameter(torch.ones(2)))
    with pytest.raises(ShardingError, match="_free_full_params"):
        model._free_full_params()
    with pytest.raises(ShardingError, match="_post_backward_hook"):
        model._post_backward_hook = print
    scalar = Block()
    scalar.gain = nn.Parameter(torch.tensor(1.0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        FSDP(scalar)
    assert any("'gain' stays whole" in str(warning.message) for warning in caught)
    assert not hasattr(scalar.gain, "_is_sharded")


def test_wrapping_does_nothing_outside_enable_wrap():
    block = Block()
    assert wrap(block) is block
    assert auto_wrap(block) is block
    with pytest.raises(ShardingError, match="wrapper_cls"), enable_wrap():
        pass


@on_ranks(2)
def test_a_linked_parameter_is_whole_in_forward():
    """As fairscale's MEVO reaches its weight."""

    class Linked(nn.Linear):
        def forward(self, x):
            return x @ self.bias._linked_param.T + self.bias

    def build():
        layer = Linked(WIDTH, WIDTH)
        layer.bias._linked_param = layer.weight
        return layer.to(device())

    train_both(FSDP(seeded(build)), seeded(build), loss=vector_loss)


@pytest.mark.gpu
@on_ranks(2)
def test_mixed_precision_with_fp32_weights_casts_inputs_under_autocast():
    layer, dtypes = nn.Linear(WIDTH, WIDTH), []
    layer.register_forward_pre_hook(lambda _, inputs: dtypes.append(inputs[0].dtype))
    model = FSDP(layer, mixed_precision=True, compute_dtype=torch.float32, compute_device=device())
    with torch.autocast("cuda"):
        model(vectors(0, 0))
    model(vectors(0, 0))
    assert dtypes == [torch.float16, torch.float32]
