"""Scalars on the GPU may differ between the ranks."""

import pytest
import torch

from anyshard import ShardingError
from parity import assert_close, pair, sgd, token_loss
from ranks import device, on_ranks, rank

pytestmark = pytest.mark.gpu


@on_ranks(2)
def test_a_product_with_this_ranks_scalar_is_this_ranks():
    (model, plain), own = pair(), torch.tensor(1.0 + rank(), device=device())
    for ours, theirs in zip(model.parameters(), plain.parameters()):
        assert_close((own * ours.detach()).sum(), (own * theirs.detach()).sum(), 1e-4)
        assert_close(ours.detach().clone().mul_(own).sum(), (own * theirs.detach()).sum(), 1e-4)


@on_ranks(2)
def test_gradients_that_are_scaled_differently_are_never_saved(tmp_path):
    model, _ = pair()
    optimizer = sgd(model)
    token_loss(model, 0, rank()).backward()
    with pytest.raises(ShardingError, match="scalar on the GPU that differs between the ranks"):
        torch._foreach_mul_([each.grad for each in model.parameters()], torch.tensor(1.0 + rank(), device=device()))
        optimizer.step()
        model.save(tmp_path / "last")
    assert not list(tmp_path.iterdir())
