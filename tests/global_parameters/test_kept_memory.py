"""Memory that other code has a view of: it stays true, and costs nothing once the view has gone."""

import gc

import pytest
from torch import nn

from anyshard import ShardedModel, ShardingError
from anyshard.tensors.tensor import GlobalTensor
from parity import TORCH, WIDTH, assert_close, gathered_bytes, pair, seeded, train_both, vector_loss, vectors
from ranks import device, on_gpu, on_ranks, rank


class Editing(nn.Linear):
    """`edit` runs at the start of each forward."""

    def __init__(self, edit=lambda layer: None):
        super().__init__(WIDTH, WIDTH)
        self.edit = edit

    def forward(self, x):
        self.edit(self)
        return super().forward(x).tanh()


def stack(edit=lambda layer: None):
    return nn.Sequential(Editing(), Editing(edit), Editing())


@pytest.mark.core
@on_ranks(2)
def test_only_the_unit_with_a_kept_view_stays_and_only_while_that_lives(sharding_backend):
    kept = []
    module = seeded(lambda: stack(lambda layer: kept.append(layer.weight[0])))
    model = ShardedModel(module, backend=sharding_backend, units=[Editing])
    for step in range(3):
        vector_loss(model, step, rank()).backward()
        assert 4 * WIDTH * (WIDTH + 1) <= gathered_bytes(model) < 8 * WIDTH * WIDTH
    kept.clear()
    model.reshard()
    assert gathered_bytes(model) == 0


@on_ranks(2)
def test_an_edit_through_the_data_of_a_view_is_kept(sharding_backend):
    edit = lambda layer: layer.weight[1].data.mul_(0.5)  # noqa: E731
    model, plain = pair(lambda: stack(edit), backend=sharding_backend, units=[Editing])
    for each in model, plain:
        each(vectors())
    assert_close(model.module[1].weight, plain[1].weight)


@on_ranks(2)
def test_data_that_a_forward_replaces_keeps_its_values(sharding_backend):
    def binarise(layer):
        layer.full = [layer.weight.data]
        layer.weight.data = layer.weight.data.sign()

    model, plain = pair(lambda: stack(binarise), backend=sharding_backend, units=[Editing])
    assert_close(model(vectors()), plain(vectors()))
    assert_close(model.module[1].full[0], plain[1].full[0])


@pytest.mark.parametrize("when", ["in the forward", "before it"])
@on_ranks(2)
def test_a_cast_weight_that_is_not_split_shows_edits_through_data(when):
    model = ShardedModel(seeded(stack), units=[Editing], exclude=["1", "2"], param_dtype="bf16")
    last, early = model.module[2].bias, model.module[2].bias.data
    model(vectors())
    if when == "in the forward":
        model.module[2].edit = lambda layer: last.data.fill_(50)
    else:
        model.module[1].edit = lambda layer: early.fill_(50)
    assert model(vectors()).min() == 1


@on_ranks(2)
def test_a_saved_weight_can_be_looked_at_and_an_edit_of_an_activation_is_noticed(sharding_backend):
    model, plain = pair(stack, backend=sharding_backend, units=[Editing], reshard_root=True)
    result = model(vectors().requires_grad_())
    product = result.grad_fn.next_functions[0][0]
    assert_close(product._saved_mat2, plain[2].weight.t())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.mul_(2).sum().backward()


@pytest.mark.skipif(on_gpu() or TORCH < (2, 4), reason="only on the CPU, and where a storage tells that it is fixed")
@on_ranks(2)
def test_numpy_on_a_gathered_weight_is_an_error_with_the_way_round():
    model = ShardedModel(seeded(lambda: stack(lambda layer: layer.weight.detach().numpy())), units=[Editing])
    with pytest.raises(ShardingError, match=r"clone\(\)\.numpy\(\)"):
        model(vectors())


@pytest.mark.skipif(TORCH < (2, 2), reason="older releases cannot turn a tensor into a global one, and keep a copy")
@on_ranks(2)
def test_a_state_dict_from_before_the_wrap_is_sharded_too():
    module, plain = seeded(stack).to(device()), seeded(stack).to(device())
    early = module.state_dict()
    model = ShardedModel(module)
    gc.collect()
    assert all(type(value) is GlobalTensor for value in early.values()) and not model._sharded.synchronizer.mirrored
    train_both(model, plain, vector_loss)
    assert_close(dict(early), dict(plain.state_dict()))
