"""Things that training code does to parameters and optimizers behind the model's back."""

import copy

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
    vector_loss,
    vectors,
)
from ranks import from_all, on_ranks, rank, world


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

    def validation_step(self):
        return sum(parameter.square().sum() for parameter in self.parameters())

    def update_teacher(self, decay):
        for average, new in zip(self.teacher.parameters(), self.student.parameters()):
            average.data.lerp_(new.data, 1 - decay)

    def nudge(self):
        self.first.weight.data.add_(0.25)

    def init_training(self):
        self.own = torch.optim.SGD(self.parameters(), lr=0.1)

    def prepare(self, build):
        self.own = build(self)


@on_ranks(2)
def test_a_step_reads_and_edits_weights_around_its_optimizer(backend):
    model, plain = pair(Stepper, backend=backend, units=[Block])
    optimizers = sgd(model), sgd(plain)
    for step in range(3):
        model.train_step([vectors(step, rank())], optimizers[0])
        plain.train_step([vectors(step, index) for index in range(world())], optimizers[1])
    assert_same_weights(model, plain)
    with torch.no_grad():
        assert_close(model.validation_step(), plain.validation_step())


@on_ranks(2)
def test_edits_under_bf16_keep_their_precision_or_warn(recwarn):
    model, plain = pair(Stepper, param_dtype="bf16")
    for each in (model, plain):
        each.update_teacher(0.9999)
    assert_same_weights(model, plain, tolerance=1e-7)
    model.nudge()
    assert any(from_all(any("edits 'first.weight' while it is in bfloat16" in str(each.message) for each in recwarn)))


@on_ranks(2)
def test_swapping_in_other_weights_and_back(backend):
    model, plain = pair(backend=backend)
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


@on_ranks(2)
def test_an_optimizer_built_on_whole_weights_never_trains_nothing(sharding_backend):
    model, plain = pair(Stepper, backend=sharding_backend, find_unused_parameters=True)
    for each in (model, plain):
        each.init_training()
    train_both(model, plain, vector_loss, optimizers=(model.own, plain.own))
    model.prepare(sgd)
    with model.gathered():
        from_gathered = sgd(model)
    for optimizer in (model.own, from_gathered):
        with pytest.raises(ShardingError, match=r"would train nothing. Call model.adopt"):
            optimizer.step()
    train_both(model, plain, vector_loss, optimizers=(model.adopt(model.own), sgd(plain)))


@on_ranks(2)
def test_an_optimizers_own_state_dict_loads_only_on_its_rank():
    model, plain = pair(lambda: nn.Linear(WIDTH, 4, bias=False))
    optimizers = [sgd(model), sgd(plain)]
    train_both(model, plain, vector_loss, optimizers=optimizers)
    states = from_all(optimizers[0].state_dict())
    optimizers[0] = sgd(model)
    optimizers[0].load_state_dict(states[1 - rank()])
    with pytest.raises(ShardingError, match="the state of another rank's pieces"):
        optimizers[0].step()
    optimizers[0].load_state_dict(states[rank()])
    train_both(model, plain, vector_loss, optimizers=optimizers)
    optimizers[0].load_state_dict(copy.deepcopy(optimizers[1].state_dict()))  # whole, and so it is cut
    train_both(model, plain, vector_loss, optimizers=optimizers)
    optimizers[0] = sgd(model)
    optimizers[0].state[model.weight] = copy.deepcopy(optimizers[1].state[plain.weight])
    with pytest.raises(ShardingError, match=r"whole state for 'weight'.*adopt"):
        optimizers[0].step()
    train_both(model, plain, vector_loss, optimizers=(model.adopt(optimizers[0]), optimizers[1]))


@pytest.mark.skipif(not hasattr(nn.utils, "get_total_norm"), reason="it came with torch 2.6")
@on_ranks(2)
def test_torchs_total_norm_spans_the_ranks():
    model, plain = pair()
    backward_both(model, plain)
    norms = [nn.utils.get_total_norm([p.grad for p in each.parameters()]) for each in (model, plain)]
    assert_close(*norms)


@on_ranks(2)
def test_a_modules_own_loading_code_sees_whole_shapes():
    class Picky(nn.Linear):
        def _load_from_state_dict(self, state, prefix, *rest):
            if state[f"{prefix}weight"].shape != self.weight.shape:
                state[f"{prefix}weight"] = self.weight
            super()._load_from_state_dict(state, prefix, *rest)

    model, plain = pair(lambda: nn.Sequential(Picky(WIDTH, 3)))
    for seed, width in enumerate([WIDTH, 5], 1):
        for each in (model, plain):
            each.load_state_dict(seeded(lambda width=width: nn.Sequential(nn.Linear(width, 3)), seed).state_dict())
        assert_same_weights(model, plain)


@on_ranks(2)
def test_work_on_pieces_inside_gathered_is_refused(tmp_path):
    model, _ = pair()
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
