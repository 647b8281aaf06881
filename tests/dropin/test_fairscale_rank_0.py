"""fairscale scripts that save `optimizer.state_dict()` on rank 0 alone, and load it on all."""

import contextlib
import gc
import multiprocessing
import sys
import time

import pytest
import torch
import torch.distributed as dist

from anyshard import ShardingError
from anyshard.dropin.fairscale import FullyShardedDataParallel as FSDP
from anyshard.dropin.fairscale.front import FlatParameter
from anyshard.state import WHOLE_STATE
from parity import Block, Net, assert_close, backward_both, seeded, sgd, token_loss, train_both
from ranks import device, from_all, on_ranks, rank, run_on_ranks


def nested(seed=0):
    return FSDP(seeded(lambda: Net(lambda: FSDP(Block().to(device()))), seed).to(device()))


def test_rank_0s_file_resumes_at_any_rank_count(tmp_path):
    def save():
        model, plain = nested(), seeded(Net).to(device())
        optimizers = sgd(model), sgd(plain)
        train_both(model, plain, optimizers=optimizers)
        backward_both(model, plain, 2)
        time.sleep(0.1 * rank())  # rank 0 asks before the others have stepped
        for each in optimizers:
            each.step()
            each.zero_grad()
        state = optimizers[0].state_dict() if rank() == 0 else None
        weights = model.state_dict()
        if rank() == 0:
            assert_close(state[WHOLE_STATE], optimizers[1].state_dict()["state"])
            torch.save({"model": weights, "optimizer": state}, tmp_path / "last.pt")
        return plain, optimizers[1]

    def resume(plain, twin):
        file, model, other = torch.load(tmp_path / "last.pt", "cpu"), nested(1), nested(2)
        model.load_state_dict(file["model"])
        (optimizer := sgd(model)).load_state_dict(file["optimizer"])
        other.load(tmp_path / "last.pt", optimizer=(loaded := sgd(other)))
        assert_close(loaded.state_dict()["state"], optimizer.state_dict()["state"], 0)
        plain.to(device())
        twin.load_state_dict(twin.state_dict())  # which moves its state to the weights
        train_both(model, plain, steps=[3], optimizers=(optimizer, twin))

    run_on_ranks(2, resume, *run_on_ranks(3, save)[0])


@on_ranks(2)
def test_each_rank_can_still_keep_its_own_state():
    model, plain = nested(), seeded(Net).to(device())
    optimizer, twin = sgd(model), sgd(plain)
    optimizer.load_state_dict(from_all(optimizer.state_dict())[0])  # which is empty so far
    train_both(model, plain, optimizers=(optimizer, twin))
    own = optimizer.state_dict()
    assert (WHOLE_STATE in own) == (rank() == 0)
    dist.barrier()
    (optimizer := sgd(model)).load_state_dict(own)
    train_both(model, plain, steps=[2], optimizers=(optimizer, twin))
    model.local_state_dict()
    assert WHOLE_STATE not in optimizer.state_dict()


@on_ranks(2)
def test_a_step_on_one_rank_is_an_error_and_no_save_joins_two_steps():
    model = nested()
    optimizer = sgd(model)
    for step in range(2):
        token_loss(model, step, rank()).backward()
        if step == 0:
            optimizer.step()
    if rank() == 1:
        with pytest.raises(ShardingError, match=r"optimizer.step\(\) must be called on every rank"):
            optimizer.step()
    dist.barrier()
    if rank() == 0:
        with pytest.warns(UserWarning, match="pieces alone"):
            assert WHOLE_STATE not in optimizer.state_dict()
    dist.barrier()


@pytest.mark.parametrize("factor", [1, 2])
@on_ranks(2)
def test_the_others_may_move_their_state_while_rank_0_saves(factor):
    """As Lightning does when it ends. A move keeps the values, which tells it from an edit."""
    model, plain = nested(), seeded(Net).to(device())
    optimizer, twin = sgd(model), sgd(plain)
    train_both(model, plain, optimizers=(optimizer, twin))
    if rank() == 1:
        for parameter, state in optimizer.state.items():
            optimizer.state[parameter] = {key: each.cpu() * factor for key, each in state.items()}
    dist.barrier()
    if rank() == 0 and factor == 1:
        assert_close(optimizer.state_dict()[WHOLE_STATE], twin.state_dict()["state"])
    elif rank() == 0:
        with pytest.warns(UserWarning, match="edited their state"):
            assert WHOLE_STATE not in optimizer.state_dict()
    dist.barrier()


def after_one_step(index, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=index, world_size=2)
    model = FSDP(torch.nn.Linear(4, 4), backend="fsdp1", device="cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    return model, optimizer


@contextlib.contextmanager
def two_processes(main):
    ranks = [multiprocessing.get_context("fork").Process(target=main, args=[index]) for index in range(2)]
    try:
        for each in ranks:
            each.start()
        yield ranks
    finally:
        for each in ranks:
            each.kill()


@pytest.mark.unforked
def test_a_rank_that_fails_does_not_wait_for_rank_0(tmp_path):
    def main(index):
        _model, _optimizer = after_one_step(index, tmp_path)
        time.sleep(120) if index == 0 else sys.exit(3)

    with two_processes(main) as ranks:
        ranks[1].join(60)
        assert [each.exitcode for each in ranks] == [None, 3]


@pytest.mark.unforked
def test_rank_0_saves_after_the_others_have_ended(tmp_path):
    def train(index):
        _, optimizer = after_one_step(index, tmp_path)
        if index == 0:
            time.sleep(0.5)
            torch.save(optimizer.state_dict(), tmp_path / "last.pt")

    def main(index):
        train(index)
        gc.collect()

    with two_processes(main) as ranks:
        assert [each.join(60) or each.exitcode for each in ranks] == [0, 0]
    state = torch.load(tmp_path / "last.pt")[WHOLE_STATE]
    assert_close(state, {0: {"momentum_buffer": torch.ones(4, 4)}, 1: {"momentum_buffer": torch.ones(4)}})


def test_what_fairscale_would_flatten_is_a_flat_parameter():
    def kinds():
        flat, apart = FSDP(torch.nn.Linear(2, 2)), FSDP(torch.nn.Linear(2, 2), flatten_parameters=False)
        model = FSDP(torch.nn.Sequential(flat, apart))
        return [isinstance(each, FlatParameter) for each in (*model.parameters(), torch.nn.Linear(1, 1).weight)]

    assert run_on_ranks(1, kinds) == [[True, True, False, False, False]]


@pytest.mark.gpu
@on_ranks(2)
def test_a_trainer_may_call_cpu_when_it_finishes():
    model, plain = nested(), seeded(Net).to(device())
    for module in model, model.module.module, model.blocks:
        with pytest.warns(UserWarning, match="stays on cuda"):
            module.cpu()
    train_both(model.to(device()), plain)


@on_ranks(2)
def test_edits_around_a_save_or_a_load_are_never_half_taken(tmp_path):
    def build(sharded=True):
        model = seeded(lambda: torch.nn.Linear(6, 6, bias=False)).to(device())
        model = FSDP(model) if sharded else model
        return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def passed_on(optimizer):
        if rank() == 0:
            torch.save(optimizer.state_dict(), tmp_path / "state.pt")
        dist.barrier()
        saved = torch.load(tmp_path / "state.pt", map_location="cpu")
        dist.barrier()
        return saved

    plain, stepped = build(sharded=False)
    plain(torch.arange(6.0, device=device())).square().sum().backward()
    stepped.step()
    (model, first), (other, second) = build(), build()
    first.load_state_dict(passed_on(stepped))
    second.load_state_dict(passed_on(first))  # with no step in between
    expected = stepped.state[plain.weight]["momentum_buffer"].view(2, -1)[rank()]
    assert torch.equal(second.state[next(other.parameters())]["momentum_buffer"].view(-1), expected)

    saved = passed_on(first)
    saved["state"][0]["momentum_buffer"].add_(1)
    with pytest.raises(ShardingError, match="'state' was edited"):
        second.load_state_dict(saved)
    second.load_state_dict({**saved, "state": {}})
    assert not second.state

    if rank() == 1:
        first.state[next(model.parameters())]["momentum_buffer"].zero_()
    dist.barrier()
    with pytest.warns(UserWarning, match="edited their state") if rank() == 0 else contextlib.nullcontext():
        assert WHOLE_STATE not in passed_on(first)
