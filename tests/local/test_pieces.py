"""`parameters="local"`: `parameters()` and `.grad` give pieces, and within a call attributes give whole weights."""

import copy
import math
import time

import pytest
import torch
from torch import nn

from anyshard import ShardedModel, ShardingError
from anyshard.ranks import rendezvous
from parity import (
    TORCH,
    Block,
    Net,
    assert_close,
    assert_same_weights,
    backward_both,
    local_pair,
    seeded,
    sgd,
    token_loss,
    tokens,
    train_both,
    vector_loss,
    vectors,
)
from ranks import device, from_all, on_gpu, on_ranks, rank


def stack():
    return nn.Sequential(Block(), Block(), Block())


@pytest.mark.core
@on_ranks(2)
def test_autograd_grad_refuses_pieces_and_training_goes_on(sharding_backend):
    model, plain = local_pair(stack, backend=sharding_backend)
    pieces = list(model.parameters())
    for allow_unused in (True, False):
        with pytest.raises(ShardingError, match=r"no piece to give for '0.norm.weight'.*drop parameters"):
            torch.autograd.grad(vector_loss(model, 0, rank()), pieces, allow_unused=allow_unused)
    assert_close(torch.autograd.grad(pieces[2].square().sum(), pieces[2])[0], 2 * pieces[2].detach())
    with pytest.raises(RuntimeError, match="allow_unused"):
        torch.autograd.grad(pieces[2].sum(), pieces)
    train_both(model, plain, vector_loss)


@pytest.mark.core
@pytest.mark.filterwarnings("error:anyshard")
@on_ranks(2)
def test_an_edit_of_a_local_state_dict_warns_unless_it_is_loaded():
    model, plain = local_pair(stack)
    (state := model.state_dict())["0.up.weight"].mul_(2)
    model.load_state_dict(state)
    plain.state_dict()["0.up.weight"].mul_(2)
    assert_same_weights(model, plain)
    model.state_dict()["1.up.bias"].zero_()
    with pytest.warns(UserWarning, match=r"'1\.up\.bias' was edited in the state dict, and the model has not changed"):
        model(vectors())


@on_ranks(2)
def test_what_cannot_work_on_pieces_is_refused():
    model, plain = local_pair()
    mistakes = {
        "cannot be copied": lambda: copy.deepcopy(model),
        "gradient hook on 'head.bias'": lambda: model.head.bias.register_hook(print),
        "cannot change to torch.float16": model.half,
        "'head.bias' was added, replaced or deleted": lambda: setattr(
            model.head, "bias", nn.Parameter(torch.zeros(11))
        ),
        "used 'embed.weight' from parameters": lambda: model.embed.weight.norm().backward(),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ShardingError, match=message):
            mistake()
    assert model.to(device()).float() is model
    model.adapter = nn.Linear(2, 2)
    with pytest.raises(ShardingError, match=r"'adapter\.weight' was added"):
        token_loss(model, 0, rank())
    del model.adapter
    train_both(model, plain)


@on_ranks(2)
def test_a_step_right_after_no_sync_gets_every_gradient(backend):
    model, plain = local_pair(backend=backend)
    with model.no_sync():
        backward_both(model, plain)
    for each in (model, plain):
        sgd(each).step()
    assert_same_weights(model, plain)


@pytest.mark.core
@on_ranks(3)
def test_the_users_objects_become_pieces_that_add_up_to_the_model(backend):
    module, plain = seeded(Net), seeded(Net).to(device())
    before = list(module.to(device()).parameters())
    model = ShardedModel(module, backend=backend, parameters="local")
    assert all(piece is old for piece, old in zip(model.parameters(), before))
    for piece, whole in zip(model.parameters(), plain.parameters()):
        assert piece.ndim == whole.ndim
        assert sum(from_all(piece.numel())) == whole.numel() * (3 if backend == "ddp" else 1)
    train_both(model, plain, steps=range(3))
    backward_both(model, plain)
    if backend != "ddp":
        squares = sum(from_all(sum(piece.grad.square().sum() for piece in model.parameters())))
        assert_close(squares.sqrt(), nn.utils.clip_grad_norm_(plain.parameters(), 1e9))


class Nosy(Net):
    def look(self):
        return self.head.weight.clone(), next(self.parameters())

    init_weights = train_step = update_ema_teacher = look

    def edit(self):
        self.head.bias.data.mul_(3)


@on_ranks(2)
def test_one_rule_holds_for_a_method_of_any_name(sharding_backend):
    model, plain = local_pair(Nosy, backend=sharding_backend)
    for name in "look", "init_weights", "train_step", "update_ema_teacher":
        whole, piece = getattr(model, name)()
        assert_close(whole, plain.head.weight)
        assert piece is model.embed.weight and piece.shape[1:] == (1,)
    model.edit()
    plain.edit()
    train_both(model, plain)


@on_ranks(2)
def test_the_wrappers_hooks_see_whole_weights():
    model, plain = local_pair()
    shapes = []
    model.register_forward_hook(lambda wrapper, args, result: shapes.append(wrapper.head.weight.shape))
    train_both(model, plain)
    assert set(shapes) == {plain.head.weight.shape}


@on_ranks(2)
def test_a_state_dict_has_the_stored_dtypes_and_a_failed_load_changes_nothing():
    model, plain = local_pair(buffer_dtype="bf16")
    assert model.state_dict()["shift"].dtype == torch.float32
    with pytest.raises(ShardingError, match="Missing key"):
        model.load_state_dict(seeded(lambda: Net(depth=2), 3).state_dict())
    assert_same_weights(model, plain, with_buffers=False)


@on_ranks(2)
def test_backward_sees_an_edit_of_the_last_units_data(sharding_backend):
    model, plain = local_pair(stack, backend=sharding_backend)
    losses = vector_loss(model, 0, rank()), sum(vector_loss(plain, 0, index) for index in range(2)) / 2
    for each, loss in zip((model, plain), losses):
        for parameter in each.parameters():
            parameter.data.clamp_(-0.1, 0.1)
        loss.backward()
        sgd(each).step()
    assert_same_weights(model, plain)


@on_ranks(3)
def test_a_late_rank_never_reads_pieces_that_another_has_yet_to_edit():
    model, plain = local_pair()
    train_both(model, plain)
    rendezvous.PATIENCE = 0.05
    time.sleep(0.6 * (rank() == 2))
    for each in model, plain:
        for parameter in each.parameters():
            parameter.data.mul_(0.5)
    with torch.no_grad():
        assert_close(model.eval()(tokens()), plain(tokens()))


@pytest.mark.skipif(TORCH < (2, 3) and not on_gpu(), reason="torch's scaler needs a GPU before 2.3")
@on_ranks(3)
def test_torchs_scaler_skips_on_every_rank_when_one_piece_overflows():
    model, plain = local_pair()
    scaler = torch.cuda.amp.GradScaler() if TORCH < (2, 3) else torch.amp.GradScaler(device().type)
    optimizer = sgd(model)
    scaler.scale(token_loss(model, 0, rank())).backward()
    if rank() == 1:
        next(piece for piece in model.parameters() if piece.numel()).grad[0] = math.inf
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**15
    assert_same_weights(model, plain)


@pytest.mark.skipif(TORCH < (2, 6), reason="get_total_norm came with torch 2.6")
@on_ranks(3)
def test_torchs_total_norm_is_right_whoever_collected_the_gradients():
    def collect(model):
        return [p.grad.detach() for p in model.parameters()]

    model, plain = local_pair()
    backward_both(model, plain)
    for tensors in (collect, lambda each: list(each.parameters())):
        assert_close(*(nn.utils.get_total_norm(tensors(each)) for each in (model, plain)))
    assert torch.cat([gradient.flatten() for gradient in collect(model)]).norm() < nn.utils.get_total_norm(
        collect(plain)
    )
