"""Evaluation, saving, EMA and optimizers at any point of the loop."""

import pytest
import torch

from anyshard import ShardedModel, ShardingError
from parity import (
    Net,
    assert_close,
    assert_same_gradients,
    assert_same_weights,
    pair,
    seeded,
    sgd,
    token_loss,
    tokens,
    train_both,
)
from ranks import device, on_ranks, rank, world


@pytest.mark.core
@on_ranks(2)
def test_anything_may_happen_at_any_point_of_a_step(backend, tmp_path, kind):
    model, plain = pair(backend=backend, parameters=kind)

    def interrupt():
        for mode in (torch.inference_mode, torch.no_grad):
            with mode():
                assert_close(model.eval()(tokens(9)), plain(tokens(9)))
        model.train().save(tmp_path)
        assert_same_weights(model, plain)

    interrupt()
    optimizers = sgd(model), sgd(plain)
    loss = token_loss(model, 0, rank())
    interrupt()
    loss.backward()
    sum(token_loss(plain, 0, index) / world() for index in range(world())).backward()
    interrupt()
    assert_same_gradients(model, plain)
    model(tokens())  # leaves the root gathered
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    interrupt()
    model(tokens())
    for each in (model, plain):
        each.load_state_dict(seeded(Net, 4).state_dict())
    train_both(model, plain, optimizers=optimizers)


@pytest.mark.parametrize("teacher_options", [{}, {"units": ["Linear"]}, {"frozen": "replicate"}], ids=str)
@on_ranks(3)
def test_an_ema_teacher_follows_its_student(sharding_backend, teacher_options, kind):
    student, plain = pair(backend=sharding_backend, parameters=kind)
    teacher, plain_teacher = pair(
        lambda: seeded(Net, 3).requires_grad_(False), backend=sharding_backend, **teacher_options, parameters=kind
    )
    for step in range(3):
        assert_close(teacher(tokens()), plain_teacher(tokens()))
        train_both(student, plain, steps=[step])
        teacher.update_ema(student, 0.5)
        for name, average in plain_teacher.state_dict().items():
            if name != "head.weight":
                average.lerp_(plain.state_dict()[name], 0.5)
    assert_same_weights(teacher, plain_teacher)


@on_ranks(2)
def test_an_optimizer_from_before_wrapping_trains_its_layer(backend, kind):
    module, plain = seeded(Net).to(device()), seeded(Net).to(device())
    optimizers = sgd(module.blocks[1]), sgd(plain.blocks[1])
    train_both(ShardedModel(module, backend=backend, parameters=kind), plain, optimizers=optimizers)


@on_ranks(3)
def test_adopt_keeps_groups_and_state(backend, kind):
    module, plain = seeded(Net).to(device()), seeded(Net).to(device())
    optimizers = [
        torch.optim.Adam([{"params": each.blocks.parameters(), "lr": 0.1}, {"params": each.head.parameters()}], eps=0.1)
        for each in (module, plain)
    ]
    for each, optimizer in zip((module, plain), optimizers):
        token_loss(each, 0, 0).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
    model = ShardedModel(module, backend=backend, parameters=kind)
    if backend != "ddp" and kind == "local":
        with pytest.raises(ShardingError, match=r"from before the model was wrapped. Call model.adopt"):
            optimizers[0].step()
    assert model.adopt(optimizers[0]) is optimizers[0]
    train_both(model, plain, optimizers=optimizers)


ELEMENTWISE = ["Adadelta", "Adagrad", "Adam", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]


@on_ranks(3)
def test_torchs_elementwise_optimizers_train_and_resume(tmp_path, kind):
    for name in ELEMENTWISE:
        options = {"lr": 0.01} if name in ("ASGD", "Rprop") else {"lr": 0.01, "eps": 0.1}
        model, plain = pair(lambda: Net(depth=1), parameters=kind)
        cls = getattr(torch.optim, name)
        optimizers = [model.optimizer(cls, **options), cls(plain.parameters(), **options)]
        train_both(model, plain, steps=[0], optimizers=optimizers)
        model.save(tmp_path, optimizer=optimizers[0])
        optimizers[0] = cls(model.parameters(), **options)
        model.load(tmp_path, optimizer=optimizers[0])
        train_both(model, plain, steps=[1], optimizers=optimizers)
