"""A model that leaves its GPU between phases, and one that reaches it only in shards."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import simulator
from anyshard import ShardedModel, ShardingError
from anyshard.dropin import ddp
from anyshard.dropin.deferring import defer_moves
from parity import BACKENDS, assert_close, seeded, vectors
from ranks import device, on_ranks, rank
from state.test_subclasses import Listed, net, output
from under_ddp import plain

pytestmark = pytest.mark.simulated
WIDTH, DEPTH = 128, 16
WEIGHT_BYTES = 4 * WIDTH * WIDTH * DEPTH


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.gain = nn.Linear(WIDTH, WIDTH), nn.Parameter(torch.ones(()))
        self.register_buffer("shift", torch.rand(WIDTH))

    def forward(self, x):
        return (self.base(x) * self.gain + self.shift).tanh()


def blocks():
    return seeded(lambda: nn.Sequential(*(Block() for _ in range(DEPTH))))


def backward(model, step):
    model(vectors(step, rank(), (2, WIDTH))).square().mean().backward()


def move_state(optimizer, place):
    for state in optimizer.state.values():
        for key, value in state.items():
            if key != "step":
                state[key] = value.to(place, non_blocking=True)


def phases(model, while_away):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-3)
    for step in range(3):
        optimizer.zero_grad()
        backward(model, step)
        if step == 1:  # with gradients
            model.cpu().to(device())
        optimizer.step()
        optimizer.zero_grad()
        before = torch.cuda.memory_allocated()
        model.to("cpu"), move_state(optimizer, "cpu")
        while_away(model, optimizer, before - torch.cuda.memory_allocated())
        model.to(device()), move_state(optimizer, device())
    return plain(list(model.parameters()))


@on_ranks(2)
def test_weights_and_state_leave_the_gpu_and_stay_sharded(sharding_backend):
    outputs = []

    def evaluate(model, optimizer, freed):
        assert all(each.device.type == "cpu" for each in (*model.parameters(), *model.buffers()))
        with torch.no_grad():
            outputs.append(model.module(vectors(0, 0, (2, WIDTH)).cpu()))
            model.module[0].base.weight.mul_(0.9)
        if rank() == 0:
            torch.save((model.state_dict(), optimizer.state_dict()), io.BytesIO())
        dist.barrier()
        return freed

    def check(model, optimizer, freed):
        assert freed >= 3 * WEIGHT_BYTES // 2
        parts = [
            state["exp_avg"]._anyshard_view.cell.storage.part
            for state in optimizer.state.values()
            if state["exp_avg"].dim()
        ]
        assert sum(part.nbytes for part in parts) < 0.6 * WEIGHT_BYTES and not any(part.is_cuda for part in parts)
        with pytest.raises(ShardingError, match="was moved to the CPU"):
            backward(model.module, 0)
        evaluate(model, optimizer, freed)

    class Averaged(nn.Module):
        """DDP's buckets would stay behind."""

        def __init__(self):
            super().__init__()
            self.module = blocks().to(device())
            for each in self.parameters():
                each.register_hook(lambda gradient: (dist.all_reduce(mean := gradient / 2), mean)[1])

        def forward(self, x):
            return self.module(x)

    expected = phases(Averaged(), evaluate)
    assert_close(phases(ShardedModel(blocks(), backend=sharding_backend), check), expected, 1e-4)
    ddp.install(sharding_backend)
    assert_close(phases(wrapper := DistributedDataParallel(blocks().to(device())), check), expected, 1e-4)
    assert_close(plain(dict(wrapper.stream_weights())), plain(dict(wrapper.module.state_dict())), 0)
    assert_close(outputs[3:], outputs[:3] * 2, 1e-4)


@on_ranks(2)
def test_one_rank_moves_alone_and_what_others_hold_stays_true(backend, tmp_path):
    for options in (
        {},
        {"strategy": "none"},
        {"offload": True},
        {"memory_budget": "1GiB", "param_dtype": "bf16", "cast_inputs": "all"},
    ):
        if backend == "ddp" and options:
            continue
        model = ShardedModel(blocks(), backend=backend, **options)
        backward(model, 0)
        state, gradients = model.state_dict(), plain([each.grad for each in model.parameters()])
        if rank() == 0:
            model.cpu()
        dist.barrier()
        if rank() == 1:
            assert_close(plain(model.state_dict()), dict(blocks().state_dict()), 0)
        assert_close(plain(state), dict(blocks().state_dict()), 0)
        model.cpu().save(tmp_path / "parked")
        model.load(tmp_path / "parked")
        assert_close({name: each.cpu() for name, each in model.stream_weights()}, dict(blocks().state_dict()), 0)
        backward(model.to(device()), 0)
        assert_close(plain([each.grad / 2 for each in model.parameters()]), gradients)
    for form in torch.int8, Listed:
        model = ShardedModel(net(form), backend=backend)
        assert_close(output(model.cpu().to(device())), output(net(form)))


@on_ranks(2)
def test_a_state_dict_from_before_a_move_keeps_its_values():
    for options in {}, {"strategy": "none"}, {"offload": True}:
        model = ShardedModel(blocks(), **options)
        on_device, on_host = model.state_dict(), model.cpu().state_dict()
        backward(model.to(device()), 0)
        torch.optim.SGD(model.parameters(), lr=10).step()
        for state in on_device, on_host:
            assert_close(plain(state), dict(blocks().state_dict()), 0, str(options))
        model.load_state_dict(on_host)
        assert_close(plain(model.state_dict()), dict(blocks().state_dict()), 0)
    model.module.register_buffer("late", torch.ones(1, dtype=torch.float64))
    assert model.module.float().late.dtype == torch.float32 and model.module.to(device()).late.is_cuda


@pytest.mark.skipif("fsdp2" not in BACKENDS, reason="needs FSDP2")
@on_ranks(2)
def test_the_fsdp2_drop_in_moves_too():
    from anyshard.dropin.fsdp2 import fully_shard

    model = blocks().to(device())
    for module in (*model, model):
        fully_shard(module)
    backward(model, 0)
    before, gradients = torch.cuda.memory_allocated(), [each.grad.full_tensor().cpu() for each in model.parameters()]
    assert (
        next(model.cpu().parameters()).device.type == "cpu" and torch.cuda.memory_allocated() <= before - WEIGHT_BYTES
    )
    backward(model.to(device()), 0)
    assert_close([each.grad.full_tensor().cpu() / 2 for each in model.parameters()], gradients)


@on_ranks(2)
def test_a_stream_holds_few_weights_at_a_time():
    model = ShardedModel(blocks(), units=Block)
    before = torch.cuda.memory_allocated()
    with simulator.recording() as record:
        assert sum(1 for _ in model.stream_weights(bucket=WEIGHT_BYTES // 5)) == 4 * DEPTH
    assert record.peak_memory - before < WEIGHT_BYTES // 2


def adapted():
    model = blocks()
    for block in model:
        block.base.requires_grad_(False)
    return model


def script(before_wrapping):
    model = adapted().to(device())
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.5)
    seen = before_wrapping(model)
    model = DistributedDataParallel(model)
    for step in range(2):
        optimizer.zero_grad()
        backward(model, step) if next(model.parameters()).dtype == torch.float32 else None
        optimizer.step()
    return [seen, [each.dtype for each in model.parameters()] == [torch.float32] * 3 * DEPTH], model


@on_ranks(4)
def test_a_deferred_model_never_lies_whole_on_a_gpu(sharding_backend):
    def usual(model):
        model.load_state_dict(seeded(lambda: nn.Sequential(*(Block() for _ in range(DEPTH))), 1).state_dict())
        average = copy.deepcopy(model).half().cuda()
        return [str(each.device) == str(device()) for each in (*model.parameters(), *average.parameters())]

    seen, model = script(usual)
    expected = seen, plain(model.state_dict())
    del model
    ddp.install(sharding_backend)
    before = torch.cuda.memory_allocated()
    with defer_moves(is_asked=True), simulator.recording() as record:
        seen, model = script(usual)
    assert record.peak_memory - before <= WEIGHT_BYTES // 2
    assert seen == expected[0]
    assert_close(plain(model.state_dict()), expected[1])


def edits_a_state_dict_from_before(model):
    state = model.cpu().state_dict()
    model.to(device())
    state["0.base.weight"].zero_()
    model.load_state_dict({"1.base.weight": torch.ones(WIDTH, WIDTH)}, strict=False)
    return state["1.base.weight"].sum().item()


def edits_what_it_has_assigned(model):
    wide = model[0].base.weight.data = model[0].base.weight.double()
    wide.mul_(2)
    model.float()


USES = (
    lambda model: model(vectors(0, 0, (2, WIDTH))).tolist(),
    lambda model: (torch.manual_seed(1), nn.init.normal_(model[0].base.weight, std=0.1))[1].is_cuda,
    lambda model: model[1].base.weight.data.mul_(2).device == device(),
    lambda model: [each.is_cuda for each in model.state_dict().values()],
    lambda model: setattr(model[0].base.bias, "data", model[1].base.bias),
    lambda model: model.half().float().to(memory_format=torch.channels_last) is model,
    lambda model: (model[0].gain * 2).backward(),
    lambda model: torch.save(model, io.BytesIO()),
    lambda model: torch.func.grad(lambda x: model[0](x).sum())(vectors(0, 0, (WIDTH,))).tolist(),
    edits_a_state_dict_from_before,
    edits_what_it_has_assigned,
)


@on_ranks(2)
def test_whatever_is_done_first_the_result_is_the_same():
    def results():
        return [plain([seen, model.state_dict()]) for seen, model in map(script, USES)]

    expected = results()
    ddp.install()
    with defer_moves(is_asked=True):
        for number, (ours, theirs) in enumerate(zip(results(), expected)):
            assert ours[0] == theirs[0], number
            assert_close(ours[1], theirs[1], name=str(number))


@on_ranks(1)
def test_code_that_gets_past_a_deferred_parameters_class_is_an_error():
    def assigned(weight):
        (other := torch.empty(0, device=device())).data = weight
        return other + 1

    def native(weight):
        with torch._C.DisableTorchFunction():
            return weight @ weight

    with defer_moves(is_asked=True):
        weight = blocks().to(device())[0].base.weight
    for use in torch.tensor, lambda each: torch.as_tensor(each, dtype=torch.float64), assigned, native:
        with pytest.raises(RuntimeError, match=r"Use p\.detach\(\) there"):
            use(weight)
    assert_close(assigned(weight.detach()).cpu(), blocks()[0].base.weight + 1)


@on_ranks(1)
def test_without_the_flag_only_what_could_not_fit_waits(monkeypatch):
    monkeypatch.setattr(simulator.cuda, "_MEMORY", WEIGHT_BYTES * 3 // 4)
    with defer_moves(is_asked=False):
        large = blocks().to(device())
        assert torch.cuda.memory_allocated() < WEIGHT_BYTES // 10 and large[0].base.weight.is_cuda
        small = blocks().to(device(), torch.bfloat16)
        assert torch.cuda.memory_allocated() > WEIGHT_BYTES // 2 and type(small[0].gain) is nn.Parameter
