"""A rank that is left alone gets an error that says why."""

import contextlib
import sys

import pytest
import torch
import torch.distributed as dist

from anyshard import ShardedModel, ShardingError
from parity import Block, Net, assert_close, pair, token_loss, tokens, train_both, vectors
from ranks import on_ranks, rank


def impatient(model):
    """Only now, since a busy machine can take longer than this to start the ranks."""
    model._sharded.topology.roll_call.timeout = 0.2
    return model


@contextlib.contextmanager
def only_rank_0_comes(model, message):
    roll_call, synchronizer = model._sharded.topology.roll_call, model._sharded.synchronizer
    patience, roll_call.timeout, synchronizer.timeout = roll_call.timeout, 0.1, 0.1
    with pytest.raises(ShardingError, match=message) if rank() == 0 else contextlib.nullcontext():
        yield
    roll_call.timeout = synchronizer.timeout = patience
    dist.barrier()


@pytest.mark.core
@on_ranks(3)
def test_a_call_on_one_rank_names_itself_and_the_missing_ranks(sharding_backend, tmp_path, kind):
    model, plain = pair(backend=sharding_backend, parameters=kind)
    train_both(model, plain)
    calls = {
        "save": lambda: model.save(tmp_path),
        "load": lambda: model.load(tmp_path),
        "load_state_dict": lambda: model.load_state_dict(plain.state_dict()),
        "gathered": model.gathered().__enter__,
        "clip_grad_norm_": lambda: model.clip_grad_norm_(1),
    }
    if kind == "local":
        calls.update(state_dict=model.state_dict, forward=torch.no_grad()(lambda: model(tokens())))
    for name, call in calls.items():
        with only_rank_0_comes(model, rf"{name}\(\) must be called on every rank.*ranks 1, 2"):
            if rank() == 0:
                call()
    model.save(tmp_path)
    model.load(tmp_path)
    train_both(model, plain)


@on_ranks(2)
def test_the_timeout_option_covers_construction():
    if rank() == 0:
        with pytest.raises(
            ShardingError, match=r"ShardedModel\(\) must be .* rank 1 did not call it within 0.2 seconds"
        ):
            ShardedModel(Net(), timeout=0.2)


@on_ranks(2)
def test_different_calls_fail_on_both_ranks(tmp_path):
    model = ShardedModel(Net())
    with pytest.raises(ShardingError, match=r"(?=.*rank 0 at save\(\))(?=.*rank 1 at clip_grad_norm_\(\))"):
        model.clip_grad_norm_(1) if rank() else model.save(tmp_path)


@on_ranks(3)
def test_ranks_that_built_different_things_fail_at_construction():
    odd = rank() == 2
    with pytest.raises(
        ShardingError, match=r"rank 0 has .* 'blocks.0.up.weight' of shape \(5, 7\).*rank 2 has .*\(6, 7\)"
    ):
        ShardedModel(Net(lambda: Block(5 + odd)))
    with pytest.raises(ShardingError, match=r'rank 0 has strategy="full", where rank 2 has strategy="grad_op"'):
        ShardedModel(Net(), strategy="grad_op" if odd else "full")
    with pytest.raises(ShardingError, match=r"trainable parameter 'embed.weight'.*frozen parameter 'embed.weight'"):
        ShardedModel(Net().requires_grad_(not odd))
    with pytest.raises(ShardingError, match="Unknown option 'unit'"):
        ShardedModel(Net(), **({"unit": 1} if odd else {}))


class Branching(Net):
    def forward(self, x, takes_branch):
        x = self.blocks[0](x)
        return self.head(self.blocks[2](self.blocks[1](x) if takes_branch else x)).square().mean()


@on_ranks(2)
def test_a_branch_that_one_rank_takes_from_the_start_is_right(sharding_backend):
    model, plain = pair(Branching, backend=sharding_backend)
    with pytest.warns(UserWarning, match=r"only some ranks needed to gather unit 'blocks\.1'"):
        train_both(model, plain, lambda each, step, index: each(vectors(step, index), index == 0))


@on_ranks(2)
def test_all_ranks_may_change_their_path_together(sharding_backend):
    model, plain = pair(Branching, backend=sharding_backend)
    train_both(model, plain, lambda each, step, index: each(vectors(step, index), step % 3 == 2), steps=range(4))
    # Both ways are known by now, so the ranks vote here and may differ.
    train_both(model, plain, lambda each, step, index: each(vectors(step, index), index == 0))


@on_ranks(2)
def test_a_rank_that_leaves_the_usual_path_alone_names_the_unit(sharding_backend, kind):
    """The units have one size, so without the check their weights would mix silently."""
    model, plain = pair(Branching, backend=sharding_backend, parameters=kind)
    train_both(model, plain, lambda each, step, index: each(vectors(step, index), False))
    with pytest.raises(ShardingError, match=r"gather unit 'blocks\.[12]'.*find_unused_parameters=True"):
        model(vectors(), rank() == 0).backward()
        model.clip_grad_norm_(1)  # on a GPU the host runs ahead, and may hear of it only here


@on_ranks(2)
def test_uneven_evaluation_inside_gathered(backend):
    model, plain = pair(backend=backend)
    with model.eval().gathered(), torch.no_grad():
        for step in range(3 * rank()):
            assert_close(model(tokens(step)), plain(tokens(step)))
    train_both(model.train(), plain)
    with model.gathered(), pytest.raises(ShardingError, match="computed inside gathered"):
        token_loss(model, 0, 0).backward()


@on_ranks(2)
def test_uneven_evaluation_inside_one_method(sharding_backend):
    class Evaluating(Net):
        @torch.no_grad()
        def evaluate(self, batches):
            return [self(batch) for batch in batches]

    model, plain = pair(Evaluating, backend=sharding_backend)
    batches = [tokens(step) for step in range(1 + 2 * rank())]
    assert_close(model.eval().evaluate(batches), plain.evaluate(batches))


@on_ranks(2)
def test_the_ordinary_step_pays_nothing(sharding_backend):
    model = ShardedModel(Net(), backend=sharding_backend)
    optimizer = model.optimizer(torch.optim.AdamW)

    def step():
        with model.no_sync():
            token_loss(model, 0, rank()).backward()
        token_loss(model, 1, rank()).backward()
        model.clip_grad_norm_(1)
        optimizer.step()
        optimizer.zero_grad()

    step()
    checks = []
    sys.setprofile(lambda frame, event, _: event == "call" and checks.append(frame.f_code.co_name))
    step()
    sys.setprofile(None)
    assert "take_turn" in checks
    assert not {"_vote", "_call_roll", "regroup"} & set(checks)


@pytest.mark.parametrize("finds", [True, False])
@on_ranks(2)
def test_the_branches_taken_change_from_step_to_step(backend, finds):
    taken = [(1, 1), (1, 1), (1, 0), (0, 0), (0, 1)] if finds else [(1, 0), (1, 1), (0, 0), (0, 1)]
    model, plain = pair(Branching, backend=backend, find_unused_parameters=finds)
    train_both(
        model, plain, lambda each, step, index: each(vectors(step, index), taken[step][index]), range(len(taken))
    )


@on_ranks(2)
def test_ranks_differ_in_one_of_two_models_of_a_graph(sharding_backend):
    first, plain_first = pair(lambda: torch.nn.Sequential(Block(), Block()), backend=sharding_backend)
    second, plain_second = pair(Branching, backend=sharding_backend, find_unused_parameters=True)
    both, plain = torch.nn.ModuleList([first, second]), torch.nn.ModuleList([plain_first, plain_second])
    train_both(both, plain, lambda each, step, index: each[1](each[0](vectors(step, index)), index == step), range(3))
