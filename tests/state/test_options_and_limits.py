"""Global parameters with our other options, and what they refuse or warn of."""

import ctypes
import warnings

import pytest
import torch
from torch import nn

import anyshard
from anyshard import ShardedModel, ShardingError
from anyshard.versions.transforms import can_compile
from parity import TORCH, Block, Net, assert_close, seeded, token_loss, tokens
from ranks import device, on_gpu, on_ranks, rank
from under_ddp import Job, assert_as_under_ddp, assert_same, outcome, plain, sharding


def penalised_and_edited(job):
    weight = job.module.blocks[0].up.weight
    job.train(
        penalty=lambda: 0.01 * weight.square().sum(),
        before_step=lambda: nn.utils.clip_grad_norm_(job.model.parameters(), 1.0),
        after_step=lambda: weight.data.clamp_(-0.3, 0.3),
    )
    with torch.no_grad():
        return job.module(tokens(0, 9)).float() if rank() == 1 else None


@pytest.mark.parametrize(
    "options", [{"param_dtype": "bf16"}, {"offload": True}, {"find_unused_parameters": True}], ids=str
)
@on_ranks(2)
def test_with_an_option(sharding_backend, options):
    assert_as_under_ddp(penalised_and_edited, sharding_backend, 1e-1 if "param_dtype" in options else 1e-5, options)


class Clamping(Block):
    def forward(self, x):
        self.up.bias.data.clamp_(-0.1, 0.1)
        return super().forward(x)


@pytest.mark.skipif(not can_compile(), reason="this torch cannot compile on this Python")
@pytest.mark.parametrize(
    ("block", "compiler"),
    # On torch 2.4, AOTAutograd fails on the plain `Clamping` too.
    [(Block, "aot_eager"), (Clamping, "eager"), *[(Clamping, "aot_eager")] * (TORCH >= (2, 5))],
)
@on_ranks(2)
def test_compiled_units(block, compiler):
    options = {"compile": {"backend": compiler}}
    assert_as_under_ddp(penalised_and_edited, "fsdp1", options=options, make=lambda: Net(block))


@on_ranks(1)
def test_on_one_rank():
    assert_as_under_ddp(penalised_and_edited, "auto")


@on_ranks(2)
def test_a_model_from_the_meta_device():
    def wrap(module):
        return anyshard.shard(
            module.to("meta"),
            init=lambda layer: [t.data.fill_(0.1) for t in (*layer.parameters(False), *layer.buffers(False))],
        )

    job = Job(wrap)
    assert torch.equal(job.module.embed.weight.cpu(), torch.full((11, 7), 0.1))
    job.train()
    assert job.module.embed.weight.std() > 0


@pytest.mark.parametrize("kind", ["ours", *["torch's"] * (TORCH >= (2, 3) or on_gpu())])
@on_ranks(3)
def test_a_loss_scaler_skips_the_step_on_all_ranks_if_one_element_overflows(kind):
    def script(job):
        is_ours = kind == "ours" and isinstance(job.model, ShardedModel)
        scaler = (
            job.model.grad_scaler() if is_ours else torch.amp.GradScaler(device().type) if TORCH >= (2, 3) else None
        )
        for step in range(3):
            job.optimizer.zero_grad()
            (job.loss() if scaler is None else scaler.scale(job.loss())).backward()
            if step == 1:
                job.module.embed.weight.grad[0, 0] = torch.inf
            if scaler is not None:
                scaler.step(job.optimizer)
                scaler.update()
                assert scaler.get_scale() == 2 ** (15 if step else 16)
            elif step != 1:
                job.optimizer.step()

    assert_as_under_ddp(script, "fsdp1")


@on_ranks(2)
def test_the_models_own_helpers_match_those_on_local_parameters():
    def script(job):
        average = job.wrap(seeded(Net, 4), units=[nn.LayerNorm])
        norms = job.train(
            before_step=lambda: job.model.clip_grad_norm_(0.1), after_step=lambda: average.update_ema(job.model, 0.5)
        )
        with job.model.gathered(writeback=True):
            job.module.head.bias.data[:2] = 1
        return norms, average.state_dict()

    expected = outcome(script, lambda module, **options: ShardedModel(module, parameters="local", **options))
    assert_same(outcome(script, sharding("auto")), expected, 1e-6, "helpers")


@on_ranks(2)
def test_backward_may_name_its_inputs():
    job, plain = Job(sharding("fsdp1")), seeded(Net).to(device())
    job.loss().backward(inputs=list(job.module.blocks[1].parameters()))
    sum(token_loss(plain, 0, index) / 2 for index in range(2)).backward()
    assert_close(job.module.blocks[1].up.weight.grad, plain.blocks[1].up.weight.grad)
    assert job.module.blocks[0].up.weight.grad is None


@on_ranks(2)
def test_what_cannot_be_done_names_the_parameter():
    job = Job(sharding("fsdp1"))
    weight, name = job.module.blocks[0].up.weight, "'blocks.0.up.weight'"
    with torch.no_grad():
        for change in (
            lambda: setattr(weight, "data", weight.data[:2]),
            lambda: weight.t_(),
            lambda: weight.resize_(3),
            lambda: job.module.blocks[0].up.half(),
            lambda: setattr(job.module.blocks[0].up, "weight", nn.Parameter(torch.ones(1))),
        ):
            with pytest.raises(ShardingError, match=name):
                change()
    with pytest.raises(RuntimeError, match="leaf Variable"):
        weight.mul_(2)
    if TORCH >= (2, 0):
        for parameters in (dict(job.module.named_parameters()), {"embed.weight": torch.ones(11, 7)}):
            with pytest.raises(ShardingError, match=r"'embed.weight'.*plain model"):
                torch.func.grad(lambda given: torch.func.functional_call(job.module, given, tokens()).sum())(parameters)
        for given in (weight, weight.detach()):
            with pytest.raises(ShardingError, match=rf"torch.func.*{name}.*plain model"):
                torch.func.grad(lambda each: each.square().sum())(given)
    job.train()
    with pytest.raises(ShardingError, match="Drop DistributedDataParallel"):
        nn.parallel.DistributedDataParallel(job.module.blocks[0])
    weight.register_hook(lambda gradient: job.optimizer.step())
    with pytest.raises(RuntimeError, match="cannot run during backward"):
        job.loss().backward()


@pytest.mark.skipif(on_gpu(), reason="its kernel is for the CPU")
@on_ranks(3)
def test_a_kernel_that_writes_through_pointers():
    def script(job):
        def copy_gradients_into_biases():
            for name, p in job.module.named_parameters():
                if name.endswith("bias"):
                    ctypes.memmove(p.data_ptr(), p.grad.data_ptr(), 4 * p.numel())

        job.train(before_step=copy_gradients_into_biases)

    assert_as_under_ddp(script, "fsdp1")


@pytest.mark.skipif(TORCH < (2, 4), reason="older releases cannot guard every access to a tensor's memory")
@on_ranks(2)
def test_native_code_is_served_if_it_calls_operators_and_refused_if_it_wants_memory():
    job = Job(sharding("fsdp1"))
    bias, expected = job.module.head.bias, seeded(Net).head.bias

    class Native(torch.optim.Optimizer):
        def step(self):
            with torch._C.DisableTorchFunction():  # as within a C++ extension
                assert_close(torch.add(bias, 1), expected + 1)
                torch.utils.dlpack.to_dlpack(bias)

    with pytest.raises(ShardingError, match=r"Native hands parameters such as 'head.bias' to a native kernel"):
        Native([bias], {}).step()


@pytest.mark.skipif(not can_compile() or TORCH < (2, 4), reason="this torch cannot compile around a subclass")
@on_ranks(2)
def test_functions_that_the_user_compiles():
    scaled = torch.compile(lambda x, weight: x * weight.data.mean() * weight, backend="aot_eager")
    whitened = torch.compile(lambda gradient: (gradient @ gradient.T @ gradient) / gradient.norm(), backend="aot_eager")

    class Scaling(Block):
        def forward(self, x):
            return super().forward(scaled(x, self.norm.weight))

    def script(job):
        weight = job.module.embed.weight
        job.train(before_step=lambda: weight.grad.add_(whitened(weight.grad)))
        job.loss().backward()

    assert_as_under_ddp(script, "fsdp1", make=lambda: Net(Scaling))


@on_ranks(2)
def test_one_warning_names_a_line_that_gathers_much():
    job = Job(sharding("fsdp1"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        job.train(after_step=lambda: [p.norm() + p.std() for p in job.model.parameters()])
        assert not [each for each in caught if "anyshard" in str(each.message)]
        job.train(after_step=lambda: [p.median() for p in job.model.parameters() for _ in range(7)])
    (warning,) = [each for each in caught if "anyshard" in str(each.message)]
    assert warning.filename == __file__ and f"median() at {__file__}:{warning.lineno}" in str(warning.message)


class TakesItsOwnWay(nn.Module):
    def __init__(self):
        super().__init__()
        self.ways = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    def forward(self, x):
        return self.ways[rank()](x)


@on_ranks(2)
def test_a_gradient_that_a_rank_only_serves_shows_while_another_model_goes_on(sharding_backend):
    def train(wrap_each, wrap_all):
        both = seeded(lambda: [nn.Linear(4, 4), TakesItsOwnWay()])
        model = wrap_all(nn.Sequential(*(wrap_each(each.to(device())) for each in both)))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.ones(4, device=device()) + rank()).square().mean().backward()
            optimizer.step()
        return plain(list(model.parameters()))

    def in_ddp(module):
        return nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)

    ours = train(lambda module: anyshard.shard(module, backend=sharding_backend), in_ddp)
    assert_same(ours, train(lambda module: module, in_ddp), 1e-5, "weights")
