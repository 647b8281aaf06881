"""Things that training code does to parameters and optimizers behind the model's back."""

import pytest
import torch
from torch import nn

from anyshard import ShardedModel, ShardingError
from parity import (
    WIDTH,
    Block,
    Net,
    assert_close,
    assert_same_weights,
    backward_both,
    pair,
    seeded,
    sgd,
    token_loss,
    tokens,
    train_both,
    vectors,
)
from ranks import on_ranks, rank, world


class Stepper(nn.Module):
    def __init__(self):
        super().__init__()
        self.position, self.first = nn.Parameter(torch.randn(WIDTH)), nn.Linear(WIDTH, WIDTH)
        self.student, self.teacher = Block(), Block().requires_grad_(False)

    def forward(self, x):
        return self.student(self.first(x)) * self.teacher(x)

    def train_step(self, batches, optimizer):
        with torch.no_grad():
            self.position.mul_(0.5)
        for average, new in zip(self.teacher.parameters(), self.student.parameters()):
            average.data = average.data * 0.5 + new.data * 0.5
        optimizer.zero_grad()
        sum(
            self(x.to(self.first.weight.device) + self.position).square().mean() / len(batches) for x in batches
        ).backward()
        optimizer.step()
        self.position.data.clamp_(-0.2, 0.2)

    def update_teacher(self, decay):
        for average, new in zip(self.teacher.parameters(), self.student.parameters()):
            average.data.lerp_(new.data, 1 - decay)

    def nudge(self):
        self.first.weight.data.add_(0.25)


@on_ranks(2)
def test_a_step_reads_and_edits_weights_around_its_optimizer(backend, kind):
    model, plain = pair(Stepper, backend=backend, units=[Block], parameters=kind)
    optimizers = sgd(model), sgd(plain)
    for step in range(3):
        model.train_step([vectors(step, rank())], optimizers[0])
        plain.train_step([vectors(step, index) for index in range(world())], optimizers[1])
    assert_same_weights(model, plain)


@on_ranks(2)
def test_edits_under_bf16_keep_their_precision_or_warn():
    model, plain = pair(Stepper, param_dtype="bf16", methods=["nudge"])
    for each in (model, plain):
        each.update_teacher(0.9999)
    assert_same_weights(model, plain, tolerance=1e-7)
    with pytest.warns(UserWarning, match="edits 'first.weight' while it is in bfloat16"):
        model.nudge()


@on_ranks(2)
def test_an_optimizer_built_on_the_copies_of_gathered_never_trains_nothing(sharding_backend, kind):
    model, plain = pair(backend=sharding_backend, parameters=kind)
    with model.gathered():
        optimizer = sgd(model)
    with pytest.raises(ShardingError, match=r"would train nothing. Call model.adopt"):
        optimizer.step()
    train_both(model, plain, optimizers=(model.adopt(optimizer), sgd(plain)))


@on_ranks(2)
def test_swapping_in_other_weights_and_back(backend, kind):
    model, plain = pair(backend=backend, parameters=kind)
    shadows = [[parameter.detach() * 0.5 for parameter in each.parameters()] for each in (model, plain)]
    backups = [[parameter.data for parameter in each.parameters()] for each in (model, plain)]
    for swapped in (shadows, backups, shadows):
        for each, tensors in zip((model, plain), swapped):
            for parameter, tensor in zip(each.parameters(), tensors):
                parameter.data = tensor
        train_both(model, plain, steps=[0])
    for tensor in (*shadows[0], *shadows[1]):
        tensor.mul_(2)  # the parameters share this memory now
    train_both(model, plain, steps=[1])


@pytest.mark.skipif(not hasattr(nn.utils, "get_total_norm"), reason="it came with torch 2.6")
@on_ranks(2)
def test_torchs_total_norm_spans_the_ranks(kind):
    model, plain = pair(parameters=kind)
    backward_both(model, plain)
    norms = [nn.utils.get_total_norm([p.grad for p in each.parameters()]) for each in (model, plain)]
    assert_close(*norms)


@on_ranks(2)
def test_a_modules_own_loading_code_sees_whole_shapes(kind):
    class Picky(nn.Linear):
        def _load_from_state_dict(self, state, prefix, *rest):
            if state[f"{prefix}weight"].shape != self.weight.shape:
                state[f"{prefix}weight"] = self.weight
            super()._load_from_state_dict(state, prefix, *rest)

    model, plain = pair(lambda: nn.Sequential(Picky(WIDTH, 3)), parameters=kind)
    for seed, width in enumerate([WIDTH, 5], 1):
        for each in (model, plain):
            each.load_state_dict(seeded(lambda width=width: nn.Sequential(nn.Linear(width, 3)), seed).state_dict())
        assert_same_weights(model, plain)


@on_ranks(2)
def test_work_on_pieces_inside_gathered_is_refused(tmp_path, kind):
    model, _ = pair(parameters=kind)
    with model.gathered():
        model.head.bias.requires_grad_(False)
    assert not model.head.bias.requires_grad
    optimizer = sgd(model)
    with model.gathered(writeback=True):
        for work in (optimizer.step, lambda: model.update_ema(model, 0.5), lambda: model.save(tmp_path)):
            with pytest.raises(ShardingError, match="Leave that block first"):
                work()


@on_ranks(1)
def test_parameters_that_share_memory_are_refused():
    module = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    module[1].weight.data = module[0].weight.data
    with pytest.raises(ShardingError, match=r"'0.weight' and '1.weight' are two parameters on the same memory"):
        ShardedModel(module)


SIDE_LOSSES = []


class Expert(Block):
    def __init__(self):
        super().__init__()
        self.gate, self.squash = nn.Linear(WIDTH, 2), nn.Tanh()

    def forward(self, x):
        y = super().forward(x)
        SIDE_LOSSES.append(self.squash(self.gate(y)).square().mean())
        return y


@on_ranks(2)
def test_a_side_loss_that_leaves_through_a_global_list(sharding_backend):
    def loss(each, step, index):
        SIDE_LOSSES.clear()
        return token_loss(each, step, index) + sum(SIDE_LOSSES)

    train_both(*pair(lambda: Net(Expert), backend=sharding_backend, prefetch=None), loss, steps=range(3))


@on_ranks(2)
def test_a_hook_added_later_to_a_module_without_parameters():
    def loss(each, step, index):
        taken = []
        hook = each.blocks[2].squash.register_forward_hook(lambda layer, args, output: taken.append(output))
        each(tokens(step, index))
        hook.remove()
        return taken[0].mean()

    model, plain = pair(lambda: Net(Expert), find_unused_parameters=True)
    train_both(model, plain, steps=[0])
    train_both(model, plain, loss)
