"""The step of another library's optimizer is recorded. It gives DDP's result, with few meetings."""

import contextlib
import copy
import math
import pickle
import re
import threading
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import simulator
from anyshard.tensors import flushing, foresight, playing, recorder
from anyshard.tensors.tensor import storage_behind
from anyshard.versions.transforms import can_compile
from meshes.layers import NEEDS_DTENSORS, Pair
from parity import SHARDING_BACKENDS, Net
from ranks import device, from_all, on_ranks, rank, run_on_ranks
from under_ddp import Job, assert_as_under_ddp, assert_same, ddp, plain, sharding

BACKEND = SHARDING_BACKENDS[-1]


class Custom(torch.optim.Optimizer):
    def __init__(self, parameters, update=None):
        super().__init__(parameters, {"lr": 0.02})
        if update is not None:
            self.update = update

    def prepare(self, parameters):
        pass

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        self.prepare([p for group in self.param_groups for p in group["params"] if p.grad is not None])
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    p.sub_(self.update(p, p.grad, self.state[p]), alpha=group["lr"])
        return loss


def entry(state, name, like):
    if name not in state:
        state[name] = torch.zeros_like(like)
    return state[name]


class Lamb(Custom):
    """It clips by the norm of all gradients first."""

    def prepare(self, parameters):
        self.clip = torch.stack([p.grad.norm() for p in parameters]).norm().div(0.1).clamp_(min=1.0)

    def update(self, p, gradient, state):
        state["step"], gradient = state.get("step", 0) + 1, gradient / self.clip
        mean = entry(state, "mean", p).lerp_(gradient, 0.1)
        square = entry(state, "square", p).mul_(0.99).addcmul_(gradient, gradient, value=0.01)
        torch.max(entry(state, "most", p), square, out=state["most"])
        direction = (mean / (1 - 0.9 ** state["step"])).div_(state["most"].sqrt().add_(1e-3)).add_(p, alpha=0.01)
        return direction.mul_(self.trust(p.norm(2.0), direction.norm(2.0), state))

    def trust(self, weight, direction, state):
        state["trust"] = torch.where(weight > 0, weight / direction, 1.0)
        return state["trust"]


class LambOnTheHost(Lamb):
    def trust(self, weight, direction, state):
        return 1.0 if weight == 0 or direction == 0 else weight / direction


class LarsOnTheHost(Custom):
    def update(self, p, gradient, state):
        weight, slope = torch.norm(p).item(), torch.norm(gradient).item()
        direction = gradient.add(p, alpha=0.01).mul(weight / (slope + 0.1) if weight else 1.0)
        if "momentum" not in state:
            state["momentum"] = torch.clone(direction).detach()
        return state["momentum"].mul_(0.9).add_(direction)


class OnLists(Custom):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            weights = group["params"]
            gradients, means = [p.grad for p in weights], [entry(self.state[p], "mean", p) for p in weights]
            torch._foreach_mul_(means, 0.9)
            torch._foreach_add_(means, gradients, alpha=0.1)
            directions = torch._foreach_add(means, weights, alpha=0.01)
            norms = torch._foreach_add(torch._foreach_norm(directions), 0.1)
            torch._foreach_div_(directions, norms)
            torch._foreach_addcmul_(weights, directions, [(each > 0).float() for each in norms], [-0.02] * len(weights))


class Muon(Custom):
    """With results in plain memory, as timm's has them."""

    def update(self, p, gradient, state):
        direction = gradient.lerp(entry(state, "momentum", p).lerp_(gradient, 0.05), 0.95)
        if p.dim() != 2:
            return direction
        x = direction.to(torch.float64, copy=True)
        x = x.mT if len(x) > x.size(1) else x
        x = x.div_(x.norm(dim=(-2, -1), keepdim=True) + 0.01).contiguous()
        square, other = x.new_empty(len(x), len(x)), torch.empty_like(x)
        for _ in range(3):
            torch.addmm(x, torch.mm(x, x.mT, out=square), x, beta=1.5, alpha=-0.5, out=other)
            x, other = other, x
        return x.mT if len(p) > p.size(1) else x


class Factored(Custom):
    """What it keeps of a result that was needed whole must be split again."""

    def update(self, p, gradient, state):
        square = gradient**2 + 1e-3
        rows = square.mean(dim=-1, keepdim=True)
        state["last"] = 0.5 * state.get("last", 0) + square / rows
        return state["last"] * gradient


class Noisy(Custom):
    def update(self, p, gradient, state):
        scale, noise = torch.ones((), device=p.device), torch.randn_like(p)
        entry(state, "noise", p).add_(noise * 0.1).mul_(scale)
        scale.add_(1)  # neither edit may reach the calls above
        noise.zero_()
        return (gradient * scale).add_(state["noise"])


def deep():
    return Net(depth=12)


def in_groups(job):
    parameters = list(job.model.parameters())
    return [{"params": parameters[:9], "lr": 0.01}, {"params": parameters[9:]}]


@contextlib.contextmanager
def counting(owner, name):
    calls, function = [], getattr(owner, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, lambda *args: calls.append(None) or function(*args))
        yield calls


def meetings_in_a_step(job):
    job.loss().backward()
    synchronizer = job.model._sharded.synchronizer
    before = synchronizer.round
    job.optimizer.step()
    return synchronizer.round - before


#: With the most meetings in a step on 20 parameters. `LambOnTheHost` has 74, since it needs a value for each.
MEETINGS = {Lamb: 2, OnLists: 1, LarsOnTheHost: 3, LambOnTheHost: 22, Muon: 16, Noisy: 1, Factored: 64}


@pytest.mark.core
@on_ranks(3)
def test_they_train_as_under_ddp_with_few_meetings_and_split_state():
    for cls, most in MEETINGS.items():

        def train(job, cls=cls, most=most):
            job.optimizer = cls(in_groups(job))
            schedule = torch.optim.lr_scheduler.StepLR(job.optimizer, 1, 0.9)
            job.train(3, after_step=schedule.step)
            state = plain(job.optimizer.state_dict()["state"])
            if not hasattr(job.model, "plan"):
                job.loss().backward()
                job.optimizer.step()
                return state
            with counting(playing.Playback, "__init__") as plans:
                assert meetings_in_a_step(job) <= most, cls
            assert not plans or cls is Factored, cls
            for p, entries in job.optimizer.state.items():
                for each in entries.values():
                    if isinstance(each, torch.Tensor):
                        assert storage_behind(each) if each.dim() else type(each) is torch.Tensor, (cls, p.shape)
            return state

        with counting(flushing.Flusher, "_play_as_usual") as replays, warnings.catch_warnings():
            warnings.filterwarnings("ignore" if cls is Factored else "error", "anyshard")
            assert_as_under_ddp(train, BACKEND, 5e-5, make=deep if cls is LambOnTheHost else Net)
        assert not replays, cls


@NEEDS_DTENSORS
@on_ranks(4)
def test_weights_that_tensor_and_expert_parallelism_have_cut():
    for cls in Lamb, LambOnTheHost, Muon:
        pair = Pair("tensor and experts", cls, backend=BACKEND)
        with counting(flushing.Flusher, "_play_as_usual") as replays:
            pair.train()
        pair.assert_same(tolerance=5e-5)
        assert not replays, cls


@pytest.mark.parametrize(
    "options", [{"strategy": "hybrid", "shard_size": 2, "exclude": ["head.bias"]}, {"offload": True}], ids=str
)
@on_ranks(4)
def test_large_parameters_and_short_tapes(options, monkeypatch):
    monkeypatch.setattr(foresight, "_LARGEST_PARAMETER", 40)
    monkeypatch.setattr(recorder, "_LEAST_RESULTS", 1)
    monkeypatch.setattr(recorder, "_LEAST_COPIES", 1)
    for cls in Lamb, LambOnTheHost, LarsOnTheHost, Muon, OnLists:

        def train(job, cls=cls):
            job.optimizer = cls(job.model.parameters())
            job.train()
            return job.optimizer.state_dict()["state"]

        assert_as_under_ddp(train, BACKEND, 5e-5, options)


@on_ranks(3)
def test_closures_and_a_model_that_runs_within_the_step():
    class Climbing(Lamb):
        def step(self, closure, with_closure):
            with torch.no_grad():
                for p in self.param_groups[0]["params"]:
                    p.mul_(1.01)
            loss = closure() if with_closure else self.again()
            super().step()
            return loss

    def train(job):
        def closure():
            job.model.zero_grad()
            (loss := job.loss()).backward()
            return loss.detach()

        lamb, climbing = Lamb(job.model.parameters()), Climbing(job.model.parameters())
        climbing.again = closure
        losses = [lamb.step(closure), lamb.step(closure=closure), *(climbing.step(closure, each) for each in (0, 1))]
        if hasattr(job.model, "plan"):
            with counting(flushing.Flusher, "_try_on_parts") as tapes:
                lamb.step(closure)
            assert len(tapes) == 2
        else:
            lamb.step(closure)
        return losses

    for options in {}, {"memory_budget": "1GiB"}:
        assert_as_under_ddp(train, BACKEND, 5e-5, options)


def summed_over_ranks(value):
    dist.all_reduce(value)
    return value


def in_another_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def under_autocast(gradient):
    doubled = gradient * 2
    with torch.autocast(device().type, dtype=torch.bfloat16):
        return doubled.sum() * gradient.exp()


def with_new_data(p, gradient):
    before = p.data
    before.mul_(0.99)
    p.data = p.data - 0.01 * gradient
    return before * 0.1


def with_new_gradient(p, gradient):
    half = gradient.mul_(2) / 4
    p.grad = half
    half.add_(0.01)
    return p.grad + gradient


def through_aliases(gradient):
    result = gradient * 2
    alias = result.data
    alias.add_(0.1)
    result.view(-1)[:1].zero_()
    return alias.detach().mul_(0.5) + result


def after_an_edit_of_a_view(p, gradient):
    before = p.norm().item()
    p.view(-1)[:2].mul_(0.5)
    return gradient * (before - p.norm().item()) + gradient.view(-1).abs().view_as(p)


def with_a_write_that_nobody_reads(p, gradient):
    doubled = gradient * 2
    p.add_(doubled, alpha=-0.01)
    doubled.mul_(gradient + 1)
    return gradient


def with_rows_that_overlap(p, gradient):
    torch._foreach_add_([gradient, p.view(-1)], [p * 0.1, gradient.view(-1)], alpha=0.1)
    return gradient


def in_another_default_dtype(gradient):
    torch.set_default_dtype(torch.float64)
    try:
        wide = (gradient > 0) * 0.1
    finally:
        torch.set_default_dtype(torch.float32)
    return gradient * wide.flatten().tolist()[0] + wide.to(gradient)


def with_a_number_that_does_not_fit(gradient):
    """torch refuses the second of two calls that differ only in a float."""
    codes = torch.zeros_like(gradient, dtype=torch.uint8)
    codes.fill_(2.0)
    with pytest.raises(RuntimeError, match="overflow"):
        codes.fill_(300.0)
    return gradient * codes


#: Each looks at a tensor that the tape has yet to compute or write, in a way of its own.
LOOKS = {
    "a list": lambda p, g: g * torch.tensor([(g * 2).norm(), g.mean()]).sum(),
    "a keyword": lambda p, g: torch.ones(p.shape, device=p.device).add_(1, alpha=g.abs().max()) * g,
    "Python's numbers": lambda p, g: g * math.sqrt(max((g + 1).norm(), 1e-3)) * float(f"{(g != 0).sum() > 0:d}"),
    "a collective": lambda p, g: g / summed_over_ranks((g + 1).norm()),
    "copies": lambda p, g: copy.deepcopy(g * 2) + pickle.loads(pickle.dumps(g.mul_(0.5))).to(g),
    "a thread": lambda p, g: in_another_thread((g.mul_(2) + 0.1).clone) * in_another_thread(g.mul_(2).norm),
    "autocast": lambda p, g: under_autocast(g) * 0.01,
    "other dtypes": lambda p, g: torch.max(g.double(), -g.double()).type_as(p) * (g > 0).to(g) * (g > 0).sum(),
    "new data": with_new_data,
    "a new gradient": with_new_gradient,
    "aliases": lambda p, g: through_aliases(g),
    "another shape": lambda p, g: (
        (g.mul_(2).view(-1) / (g.view(1, -1).norm() + 1)).view_as(p) + g.view(-1).add_(1).mean()
    ),
    "a view": after_an_edit_of_a_view,
    "a dead write": with_a_write_that_nobody_reads,
    "overlapping rows": with_rows_that_overlap,
    "a refused number": lambda p, g: with_a_number_that_does_not_fit(g),
    "a default dtype": lambda p, g: in_another_default_dtype(g),
}


@on_ranks(3)
def test_nothing_can_see_that_a_call_has_not_run_yet():
    for name, look in LOOKS.items():

        def train(job, look=look):
            job.optimizer = Custom(job.model.parameters(), lambda p, gradient, state: look(p, gradient))
            return job.train(1, after_step=lambda: [p.grad for p in job.model.parameters()])

        train.__name__ = name
        assert_as_under_ddp(train, BACKEND, 5e-5, make=lambda: Net(depth=1))


@on_ranks(3)
def test_ranks_may_take_different_ways_and_steps_too():
    class Logging(Lamb):
        def update(self, p, gradient, state):
            direction = super().update(p, gradient, state)
            if state["step"] == 2 and rank() == 1 and p.dim() == 2:
                self.seen.append((direction * 2).abs().max().item())
            if state["step"] == 3:
                self.seen.append(direction * rank())
            return direction.neg() if state["step"] == 4 and p.dim() == 1 else direction

    def train(job):
        job.optimizer = Logging(job.model.parameters())
        job.optimizer.seen = []
        job.train(5)
        return job.optimizer.seen, job.optimizer.state_dict()["state"]

    assert_as_under_ddp(train, BACKEND, 5e-5, make=lambda: Net(depth=1))


@on_ranks(2)
def test_one_rank_may_log_a_norm_that_the_others_only_compute_with():
    def update(p, gradient, state):
        direction, scale = gradient * 0.3 + 0.01 * p, p.abs().mean().item()
        norm = direction.norm()
        if rank() == 0:
            assert norm.item() >= 0
        return direction * (scale / (norm + 1e-3))

    def train(job):
        job.optimizer = Custom(job.model.parameters(), update)
        return job.train(3)

    assert_as_under_ddp(train, BACKEND, 5e-5, make=deep)


@on_ranks(3)
def test_an_error_comes_from_its_line_and_leaves_what_was_done_before():
    def update(p, gradient, state):
        state["sum"] = gradient * 2
        if p.dim() == 1:
            with pytest.raises(RuntimeError, match="overflow"):
                gradient.add(p, alpha=1e300)
            raise KeyError
        return gradient

    def train(job):
        optimizer = Custom(job.model.parameters(), update)
        job.loss().backward()
        with pytest.raises(KeyError):
            optimizer.step()
        return list(optimizer.state.values())

    assert_as_under_ddp(train, BACKEND)


@pytest.mark.skipif(not can_compile(), reason="this torch has no compiler for this Python")
@on_ranks(2)
def test_a_step_may_call_a_compiled_function():
    def train(job):
        scaled = torch.compile(lambda x: x / (x.norm() + 1), backend="eager")
        job.optimizer = Custom(job.model.parameters(), lambda p, gradient, state: scaled(gradient * 2))
        job.train(1)

    assert_as_under_ddp(train, BACKEND, make=lambda: Net(depth=1))


def scaled_mean(gradient, state: dict[str, torch.Tensor], norm):
    state["mean"].mul_(0.9).add_(gradient)
    return state["mean"] / (norm + 1) * 2


class Scaled(nn.Module):
    def forward(self, x):
        return (x + 1) * x


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@on_ranks(2)
def test_a_step_may_call_torchscript_that_has_fused_its_kernels():
    """It fuses them while it runs on DDP's plain tensors."""
    function, module = torch.jit.script(scaled_mean), torch.jit.script(Scaled())

    def update(p, gradient, state):
        entry(state, "mean", p)
        return function(gradient * 2, state, norm=gradient.norm()) + module(gradient)

    def train(job):
        job.optimizer = Custom(job.model.parameters(), update)
        job.train(1)
        with torch.no_grad():
            return job.optimizer.state_dict()["state"], [module(p) for p in job.model.parameters()]

    assert_as_under_ddp(train, BACKEND, make=lambda: Net(depth=1))


@pytest.mark.unforked
def test_the_state_resumes_on_another_number_of_ranks(tmp_path):
    def build(wrap):
        job = Job(wrap)
        job.optimizer = Lamb(job.model.parameters())
        return job

    def save():
        job = build(sharding(BACKEND))
        job.train()
        job.model.save(tmp_path / "ours", job.optimizer)
        whole = job.module.state_dict(), job.optimizer.state_dict()
        if rank() == 0:
            torch.save(whole, tmp_path / "whole")

    def values(job):
        states = job.optimizer.state_dict()["state"]
        return plain([job.module.state_dict(), [sorted(states[index].items()) for index in sorted(states)]])

    def load():
        ours, theirs = build(sharding(BACKEND)), build(ddp)
        ours.model.load(tmp_path / "ours", ours.optimizer)
        for target, state in zip((theirs.module, theirs.optimizer), torch.load(tmp_path / "whole", "cpu")):
            target.load_state_dict(state)
        for job in ours, theirs:
            job.train()
        assert_same(values(ours), values(theirs), 5e-5, "resumed")

    run_on_ranks(3, save)
    run_on_ranks(2, load)


def slow_update(p, gradient, state):
    return gradient * nn.functional.cosine_similarity(p.view(1, -1), gradient.view(1, -1)).item()


@torch.no_grad()
def slow_step(optimizer):
    for p in optimizer.param_groups[0]["params"]:
        p.sub_(slow_update(p, p.grad, None), alpha=0.01)


class SlowAfterItsBase(Custom):
    def step(self):
        super().step()
        slow_step(self)


class SlowAtFirst(Custom):
    def step(self):
        super().step()
        if not vars(self).get("has_stepped"):
            slow_step(self)
        self.has_stepped = True


class Wrapper(torch.optim.Optimizer):
    def __init__(self, inner, is_slow=False):
        super().__init__(inner.param_groups, {})
        self.inner, self.is_slow = inner, is_slow

    def step(self):
        self.inner.step()
        if self.is_slow:
            slow_step(self)


@on_ranks(2)
def test_one_that_stays_slow_gets_one_warning_on_one_rank():
    def named_in_warnings(build):
        job = Job(sharding(BACKEND))
        job.optimizer = build(job.model)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            job.train(3)
        messages = [message for messages in from_all([str(each.message) for each in caught]) for message in messages]
        return [re.search(r"model\.optimizer\((\w+), per_tensor=True\)", message)[1] for message in messages]

    def quick(cls, model):
        return cls(model.parameters(), lambda p, gradient, state: gradient)

    assert named_in_warnings(lambda model: Custom(model.parameters(), slow_update)) == ["Custom"]
    assert named_in_warnings(lambda model: model.optimizer(Custom, per_tensor=True, update=slow_update)) == []
    assert named_in_warnings(lambda model: quick(SlowAfterItsBase, model)) == ["SlowAfterItsBase"]
    assert named_in_warnings(lambda model: quick(SlowAtFirst, model)) == []
    assert named_in_warnings(lambda model: Wrapper(Custom(model.parameters(), slow_update))) == ["Custom"]
    assert named_in_warnings(lambda model: Wrapper(quick(Custom, model), is_slow=True)) == ["Wrapper"]


@pytest.mark.simulated
@on_ranks(3)
def test_a_step_makes_the_host_wait_for_nothing_and_never_holds_the_model():
    for cls in Lamb, OnLists, Muon, Noisy:
        model = sharding(BACKEND)(nn.Sequential(*(nn.Linear(127, 127) for _ in range(48))))
        optimizer = cls(model.parameters())
        for _ in range(3):
            model(torch.ones(127, device=device())).sum().backward()
            before = torch.cuda.memory_allocated()
            with simulator.recording() as record:
                optimizer.step()
        assert not record.host_waits, cls
        assert record.peak_memory - before < 0.75 * sum(4 * p.numel() for p in model.parameters()), cls
