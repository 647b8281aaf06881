"""A save after Ctrl-C, or in a signal handler, holds one step's weights, whenever the signal reaches each rank.

`ANYSHARD_TEST_SEEDS` sets how many moments each test draws.
"""

import contextlib
import copy
import multiprocessing
import os
import random
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyshard
from anyshard.ranks import rendezvous
from parity import Net, pair, seeded, token_loss
from ranks import from_all, on_gpu, on_ranks, rank, world

MOMENTS = int(os.environ.get("ANYSHARD_TEST_SEEDS", 4))


class Slow(torch.optim.SGD):
    """It runs operation by operation."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                state = self.state[parameter]
                state["momentum_buffer"] = 0.5 * state.get("momentum_buffer", 0) + parameter.grad
                parameter.sub_(state["momentum_buffer"], alpha=0.1)


class Training:
    """With the plain model's weights and momenta after each step, as the yardstick."""

    def __init__(self, backend, optimizer=torch.optim.SGD, **options):
        self.model, self._plain = pair(backend=backend, **options)
        self.optimizer = optimizer(self.model.parameters(), lr=0.1, momentum=0.5)
        self._plain_optimizer = torch.optim.SGD(self._plain.parameters(), lr=0.1, momentum=0.5)
        self.steps, self._history = 0, []
        self.step()

    def step(self, reduces_loss=False):
        self.optimizer.zero_grad()
        loss = token_loss(self.model, self.steps, rank())
        if reduces_loss:
            dist.all_reduce(total := loss.detach().clone())
            total.item()
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1)
        self.optimizer.step()
        self.steps += 1

    def save(self, way, path):
        if way == "model.save":
            self.model.save(path, self.optimizer)
        elif rank() == 0:
            torch.save([self.model.state_dict(), self.optimizer.state_dict()], path)

    def _after(self, steps):
        while len(self._history) < steps:
            self._plain_optimizer.zero_grad()
            (sum(token_loss(self._plain, len(self._history), each) for each in range(world())) / world()).backward()
            nn.utils.clip_grad_norm_(self._plain.parameters(), 1)
            self._plain_optimizer.step()
            self._history.append(_flat(self._plain.state_dict(), self._plain_optimizer.state_dict()))
        return self._history[steps - 1]

    def assert_saved_one_step(self, way, path, first):
        if way == "model.save":
            model = anyshard.ShardedModel(seeded(Net, 5), backend="ddp")
            model.load(path, optimizer := torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5))
            saved = _flat(model.state_dict(), optimizer.state_dict())
        else:
            dist.barrier()
            saved = _flat(*torch.load(path, map_location="cpu"))
        errors = [float((saved - self._after(steps)).abs().max()) for steps in range(first, self.steps + 2)]
        assert min(errors) < 1e-3, errors


def _flat(weights, state):
    momenta = [each["momentum_buffer"] for _, each in sorted(state["state"].items())]
    return torch.cat([each.detach().cpu().flatten().clone() for each in copy.deepcopy([*weights.values(), *momenta])])


def send_soon(number, moment, training):
    """Within two steps, and a little apart on each rank."""
    start = time.monotonic()
    training.step()
    seconds = max(from_all(time.monotonic() - start))
    delay = seconds * (2 * random.Random(moment).random() + random.Random(f"{moment} {rank()}").random() / 2)
    return threading.Timer(1e-3 + delay, os.kill, (os.getpid(), number))


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, Slow])
@pytest.mark.parametrize("way", ["model.save", "torch.save"])
@on_ranks(3)
def test_a_save_after_ctrl_c(sharding_backend, way, optimizer, tmp_path):
    for moment in range(MOMENTS):
        training = Training(sharding_backend, optimizer, process_group=dist.new_group())
        timer = send_soon(signal.SIGINT, moment, training)
        try:
            timer.start()
            while True:
                training.step()
        except KeyboardInterrupt:
            training.save(way, tmp_path / f"{moment}")
        training.assert_saved_one_step(way, tmp_path / f"{moment}", 2)


@pytest.mark.parametrize(
    ("way", "number"),
    [pytest.param("model.save", signal.SIGTERM, marks=pytest.mark.core), ("torch.save", signal.SIGUSR1)],
)
@on_ranks(3)
def test_a_handler_saves_and_training_goes_on(backend, way, number, tmp_path):
    """The loop has a collective of its own, in which a rank may be stuck when its signal comes."""
    rendezvous.GRACE, handled = 0.3, []
    signal.signal(number, lambda *_: handled.append(training.save(way, tmp_path / f"{len(handled)}")))
    training = Training(backend)
    for moment in range(MOMENTS):
        first = training.steps
        send_soon(number, moment, training).start()
        while min(from_all(len(handled))) == moment:
            training.step(reduces_loss=True)
        training.assert_saved_one_step(way, tmp_path / f"{moment}", first)


@pytest.mark.parametrize("early", [0, 2])
@on_ranks(3)
def test_a_handler_saves_on_either_side_of_the_buffers_broadcast(backend, early, tmp_path):
    """One rank has its signal before a forward, and the others within it."""
    training = Training(backend, timeout=600)  # longer than the test may take
    signal.signal(signal.SIGUSR1, lambda *_: training.save("model.save", tmp_path))
    training.step()
    if rank() == early:
        time.sleep(0.6)
        signal.raise_signal(signal.SIGUSR1)
    else:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    training.step()
    training.assert_saved_one_step("model.save", tmp_path, 2)


@on_ranks(2)
def test_a_second_signal_is_not_held():
    model, _ = pair()

    def insist(*_):
        signal.raise_signal(signal.SIGINT)
        time.sleep(2.1)
        signal.raise_signal(signal.SIGINT)
        pytest.fail("it was held")

    model.module.head.register_forward_hook(insist)
    with pytest.raises(KeyboardInterrupt):
        token_loss(model, 0, 0)


@on_ranks(2)
def test_a_handlers_save_is_not_taken_for_the_loops(tmp_path):
    rendezvous.GRACE, training = 0.3, Training("auto")
    signal.signal(signal.SIGUSR1, lambda *_: training.model.save(tmp_path / "preempted"))
    training.step()
    if rank() == 0:
        signal.raise_signal(signal.SIGUSR1)
    training.model.save(tmp_path / "periodic", blocking=False).result()
    for name in "preempted", "periodic":
        training.model.load(tmp_path / name)


@on_ranks(2)
def test_after_a_flag_a_late_rank_is_waited_for(tmp_path):
    rendezvous.GRACE = rendezvous.PATIENCE = 0.1
    signal.signal(signal.SIGUSR1, lambda *_: None)
    training = Training("auto")
    signal.raise_signal(signal.SIGUSR1) if rank() == 0 else time.sleep(1)
    training.model.save(tmp_path, extra=rank())
    assert training.model.load(tmp_path) == rank()


def save_on_first_rank(model):
    if dist.is_initialized() and rank() == 0:
        time.sleep(0.3)
        torch.save(model.state_dict(), "last.pt")


def only_the_first_has_a_handler(model, step):
    if rank() == 0:
        signal.signal(signal.SIGTERM, lambda *_: (save_on_first_rank(model), sys.exit(7)))
    step()
    signal.raise_signal(signal.SIGTERM)


def the_handler_sends_its_signal_again(model, step):
    def handle(number, frame):
        save_on_first_rank(model)
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)

    signal.signal(signal.SIGTERM, handle)
    step()
    signal.raise_signal(signal.SIGTERM)


def the_first_sets_a_flag(model, step):
    signal.signal(signal.SIGUSR1, lambda *_: None)
    step()
    if rank() == 0:
        signal.raise_signal(signal.SIGUSR1)
    step()
    save_on_first_rank(model)
    sys.exit(7)


def one_leaves_the_other_in_a_collective(model, step):
    with contextlib.suppress(RuntimeError):
        dist.barrier() if rank() == 0 else dist.destroy_process_group()
    save_on_first_rank(model)


def run_script(ending, index, folder):
    os.chdir(folder)
    dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=index, world_size=2)
    model = anyshard.ShardedModel(seeded(Net))
    ending(model, lambda: token_loss(model, 0, index).backward())


@pytest.mark.skipif(on_gpu(), reason="its ranks are on the CPU")
@pytest.mark.parametrize(
    ("ending", "statuses"),
    [
        (only_the_first_has_a_handler, [7, -signal.SIGTERM]),
        (the_handler_sends_its_signal_again, [-signal.SIGTERM] * 2),
        (the_first_sets_a_flag, [7, 7]),
        (one_leaves_the_other_in_a_collective, [0, 0]),
    ],
)
def test_a_rank_that_ends_stays_until_the_first_has_saved(ending, statuses, tmp_path):
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_script, args=(ending, index, tmp_path)) for index in range(2)]
    with contextlib.ExitStack() as stack:
        for each in ranks:
            each.start()
            stack.callback(each.kill)
        for each in ranks:
            each.join(60)
        assert [each.exitcode for each in ranks] == statuses
    torch.testing.assert_close(torch.load(tmp_path / "last.pt"), seeded(Net).state_dict())
