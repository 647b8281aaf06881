"""Memory that other code has a view of: it stays true, and costs nothing once the view has gone."""

import gc
import threading

import pytest
import torch
from torch import nn

import simulator
from anyshard import ShardedModel, ShardingError
from anyshard.tensors.tensor import GlobalTensor
from anyshard.versions.storages import storage_of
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


def keeping(take, kept, **options):
    """A model and its plain twin. In its first forward each puts into `kept` what `take` makes of a weight."""

    def keep(layer):
        if layer not in kept:
            kept[layer] = take(layer.weight)

    return pair(lambda: stack(keep), units=[Editing], **options)


@pytest.mark.core
@on_ranks(2)
def test_kept_memory_is_never_freed_or_moved(sharding_backend):
    """Another thread, a library with its own pointer, or another process may read it at any time."""
    ways = [
        (lambda weight: weight.detach()[:2], lambda kept: kept),
        (lambda weight: storage_of(weight), lambda kept: torch.empty(0, device=device()).set_(kept, 0, (WIDTH, WIDTH))),
    ]
    if not on_gpu():
        ways.append((lambda weight: torch.from_dlpack(weight.detach()), lambda kept: kept))
        ways.append((lambda weight: weight.detach().numpy(), torch.from_numpy))
        ways.append((lambda weight: weight.detach()[:2].share_memory_(), lambda kept: kept))
    for take, read in ways:
        kept = {}
        model, plain = keeping(take, kept, backend=sharding_backend)
        train_both(model, plain, vector_loss, steps=[0])
        address, neighbours = read(kept[model.module[1]]).data_ptr(), []
        model.module[0].edit = lambda layer, taken=neighbours: taken.append(torch.zeros(WIDTH, WIDTH + 1))
        train_both(model, plain, vector_loss, steps=[1, 2])
        assert read(kept[model.module[1]]).data_ptr() == address
        assert_close(read(kept[model.module[1]]), read(kept[plain[1]]))


@pytest.mark.skipif(on_gpu(), reason="NumPy shares only the CPU's memory")
@on_ranks(2)
def test_numpy_within_a_forward(sharding_backend):
    def read_on_one_rank(layer):
        return layer.weight.detach().numpy().std() if rank() == 0 else None

    def write(layer):
        layer.weight.detach().numpy()[0] *= 0.5

    options = {"backend": sharding_backend, "units": [Editing]}
    for parameters in "global", "local":
        train_both(*pair(lambda: stack(read_on_one_rank), parameters=parameters, **options), vector_loss)
    model, plain = pair(lambda: stack(write), **options)
    for _ in range(3):
        assert_close(model(vectors()), plain(vectors()))
    kept = {}
    model, plain = keeping(torch.from_dlpack, kept, backend=sharding_backend)
    for each in model, plain:
        each.requires_grad_(False)(vectors())
    assert gathered_bytes(model) > 0
    assert_close(kept[model.module[1]], plain[1].weight)


@on_ranks(2)
def test_assigning_data_under_a_view_that_cannot_move_is_an_error():
    kept = {}
    model, _ = keeping(storage_of if on_gpu() else lambda weight: torch.from_dlpack(weight.detach()), kept)
    model(vectors())
    with pytest.raises(ShardingError, match="cannot keep the old values"):
        model.module[1].weight.data = torch.zeros(WIDTH, WIDTH, device=device())


@on_ranks(2)
def test_gathered_gives_copies_and_loses_no_edit():
    kept = {}
    model, plain = keeping(lambda weight: weight.detach()[:2], kept)
    train_both(model, plain, vector_loss, steps=[0])
    outside, before = model.module[0].weight, plain[2].weight.detach().clone()
    with model.gathered(writeback=True):
        state = model.state_dict()
        for edited in outside, kept[model.module[1]], state["2.bias"], plain[0].weight, kept[plain[1]], plain[2].bias:
            edited.data.mul_(0.5)
    train_both(model, plain, vector_loss, steps=[1])
    assert_close(state["2.weight"], before)
    with pytest.raises(ShardingError, match="one edit would be lost"), model.gathered(writeback=True):
        outside.data.add_(1)
        model.module[0].weight.data.add_(2)


@on_ranks(2)
def test_a_forward_edits_the_next_unit_through_the_kept_data_of_a_piece():
    model, plain = pair(stack, units=[Editing], parameters="local")
    for module in model.module, plain:
        module[0].edit = lambda layer, data=module[1].bias.data: data.mul_(0.5)
    with simulator.expecting_faults():  # on a GPU the edit may overtake the prefetch, which is thrown away
        for _ in range(3):
            assert_close(model(vectors()), plain(vectors()))


@pytest.mark.skipif(TORCH < (2, 2), reason="older releases cannot turn a tensor into a global one, and keep a copy")
@on_ranks(2)
def test_a_state_dict_from_before_the_wrap_is_sharded_too():
    module, plain = seeded(stack).to(device()), seeded(stack).to(device())
    early = module.state_dict()
    model = ShardedModel(module)
    gc.collect()
    assert (
        all(type(value) is GlobalTensor for value in early.values())
        and not model._sharded.synchronizer.mirrors.storages
    )
    train_both(model, plain, vector_loss)
    assert_close(dict(early), dict(plain.state_dict()))


@pytest.mark.skipif(TORCH < (2, 0), reason="needs the compiler")
@on_ranks(2)
def test_weights_are_freed_while_the_compiler_watches_pythons_calls():
    """Python then holds one more reference to each argument, in all threads."""
    model = ShardedModel(stack(), units=Editing)

    def steps():
        for step in range(3):
            vector_loss(model, step, rank()).backward()

    steps()
    inside, done = threading.Event(), threading.Event()
    (thread := threading.Thread(target=torch._dynamo.run(lambda: (inside.set(), done.wait())), daemon=True)).start()
    inside.wait()
    steps()
    done.set(), thread.join()
    assert not gathered_bytes(model)
