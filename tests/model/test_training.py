"""The ordinary training loop."""

import math

import pytest
import torch

import simulator
from anyshard import ShardedModel
from anyshard.tensors.tensor import storage_behind
from parity import (
    TORCH,
    Block,
    Net,
    assert_close,
    assert_same_gradients,
    assert_same_weights,
    backward_both,
    count_calls,
    gathered_bytes,
    pair,
    seeded,
    token_loss,
    tokens,
    train_both,
)
from ranks import device, from_all, on_ranks, rank


@pytest.mark.core
@pytest.mark.parametrize("ranks", [1, 2, 3])
@on_ranks()
def test_gradients_and_weights_match(backend, ranks):
    model, plain = pair(backend=backend)
    assert model.backend == backend
    train_both(model, plain, steps=range(3))


@pytest.mark.core
@on_ranks(2)
def test_auto_picks_the_newest_stable_backend():
    model, plain = pair()
    assert model.backend == ("fsdp2" if TORCH >= (2, 6) else "fsdp1")
    train_both(model, plain)


@pytest.mark.core
@on_ranks(3)
def test_a_rank_holds_its_share(sharding_backend):
    model, plain = pair(lambda: Net(lambda: Block(hidden=301)), backend=sharding_backend)
    optimizer = model.optimizer(torch.optim.AdamW)
    token_loss(model, 0, rank()).backward()
    optimizer.step()
    total = sum(parameter.numel() for parameter in plain.parameters())
    shards = [param.local for param in model._sharded.params]
    held = [
        sum(local.numel() for local in shards),
        sum(local.grad.numel() for local in shards),
        sum(storage_behind(state["exp_avg"]).part.numel() for state in optimizer.state.values()),
    ]
    assert held == pytest.approx([total / 3] * 3, rel=0.02)
    assert sum(from_all(held[0])) == total
    storages = {p.storage().data_ptr(): p.storage().nbytes() for local in shards for p in (local, local.grad)}
    assert sum(storages.values()) == pytest.approx(2 * 4 * total / 3, rel=0.02)
    assert gathered_bytes(model) == 0


@pytest.mark.parametrize(
    ("options", "kept_units"), [({}, 1), ({"strategy": "grad_op"}, 4), ({"reshard_root": True}, 0)]
)
@on_ranks(2)
def test_what_stays_gathered_after_forward(sharding_backend, options, kept_units):
    model, plain = pair(backend=sharding_backend, **options)
    loss = token_loss(model, 0, rank())
    assert gathered_bytes(model) == sum(4 * bucket.length for bucket in list(model.plan.buckets())[:kept_units])
    model.reshard()
    assert gathered_bytes(model) == 0
    loss.backward()
    model.zero_grad()
    with torch.no_grad():
        assert_close(model(tokens()), plain(tokens()))
    assert gathered_bytes(model) == 0
    train_both(model, plain)


@on_ranks(3)
def test_groups_chosen_by_name_and_ndim(backend, kind):
    model, plain = pair(backend=backend, parameters=kind)
    described = [[(name, p.ndim, p.requires_grad) for name, p in each.named_parameters()] for each in (model, plain)]
    assert described[0] == described[1]

    def groups(each):
        named = dict(each.named_parameters())
        return [
            {"params": [p for name, p in named.items() if "norm" in name], "lr": 0.02, "weight_decay": 0},
            {"params": [p for name, p in named.items() if "norm" not in name and p.ndim == 1], "weight_decay": 0},
            {"params": [p for p in named.values() if p.ndim > 1]},
        ]

    settings = {"lr": 0.05, "weight_decay": 0.3, "eps": 0.1}
    optimizers = (
        model.optimizer(torch.optim.AdamW, groups(model), **settings),
        torch.optim.AdamW(groups(plain), **settings),
    )
    schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5) for optimizer in optimizers]
    for step in range(2):
        train_both(model, plain, steps=[step], optimizers=optimizers)
        for scheduler in schedulers:
            scheduler.step()


@on_ranks(2)
def test_pieces_lie_at_their_plain_paths(backend, kind):
    model, plain = pair(backend=backend, parameters=kind)
    pieces = dict(model.named_parameters())
    train_both(model, plain)
    parent, plain_parent = torch.nn.ModuleDict({"net": model}), torch.nn.ModuleDict({"net": plain})
    assert all(parent.get_parameter(f"net.{name}") is piece for name, piece in pieces.items())
    assert all(model.module.get_parameter(name) is piece for name, piece in pieces.items())
    assert model.head.weight is model.embed.weight is pieces["embed.weight"]
    assert_same_weights(parent, plain_parent)
    other = torch.nn.ModuleDict({"net": seeded(Net, 5).to(device())})
    parent.load_state_dict(other.state_dict())
    assert_same_weights(model.module, other.net)


@pytest.mark.core
@pytest.mark.parametrize("clip", ["ours", "torch's"])
@on_ranks(3)
def test_clipping_uses_the_global_norm(backend, clip, kind):
    model, plain = pair(backend=backend, exclude=["blocks.1.up"], parameters=kind)
    for step, order in enumerate([2, math.inf, 1]):
        backward_both(model, plain, step)
        limit = float(torch.nn.utils.clip_grad_norm_(plain.parameters(), 1e9, order)) / 2
        expected = torch.nn.utils.clip_grad_norm_(plain.parameters(), limit, order)
        if clip == "ours":
            norm = model.clip_grad_norm_(limit, order)
        else:
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), limit, order)
        assert type(norm) is torch.Tensor
        assert_close(norm, expected)
        assert_same_gradients(model, plain)


@on_ranks(2)
def test_the_norm_of_3_and_4_is_5_on_both_ranks(backend):
    model = ShardedModel(torch.nn.Linear(2, 1, bias=False), backend=backend)
    model(torch.tensor([3.0, 4.0], device=device())).sum().backward()
    assert model.clip_grad_norm_(10).item() == pytest.approx(5)


@pytest.mark.xfail(simulator.is_active(), reason="the simulated GPU adds as the CPU's kernel does, in one long run")
@on_ranks(1)
def test_the_norm_of_a_large_gradient_is_exact():
    model = ShardedModel(torch.nn.Linear(4_000_003, 1, bias=False))
    gradient = torch.randn(4_000_003, device=device())
    model(gradient).sum().backward()
    assert model.clip_grad_norm_(math.inf).item() == pytest.approx(gradient.double().norm().item(), rel=1e-6)


@pytest.mark.core
@on_ranks(3)
def test_no_sync_reduces_once_per_unit(backend, kind):
    model, plain = pair(backend=backend, parameters=kind)
    reductions = count_calls(model, "reduce")
    with model.no_sync():
        backward_both(model, plain, 0)
        backward_both(model, plain, 1)
    assert reductions == []
    backward_both(model, plain, 2)
    assert len(reductions) == len(set(reductions)) == 4
    assert_same_gradients(model, plain)
    backward_both(model, plain, 3)
    assert_same_gradients(model, plain)


@pytest.mark.core
@on_ranks(3)
def test_state_dicts_are_the_plain_models(backend, kind):
    model, plain = pair(backend=backend, param_dtype="bf16", parameters=kind)
    state = model.state_dict()
    assert [(key, value.shape, value.dtype) for key, value in state.items()] == [
        (key, value.shape, value.dtype) for key, value in plain.state_dict().items()
    ]
    assert state["head.weight"].data_ptr() == state["embed.weight"].data_ptr()
    assert_same_weights(model, plain, tolerance=0, with_buffers=False)
    first_only = model.state_dict(rank0_only=True)
    assert bool(first_only) == (rank() == 0)
    other = seeded(Net, 9)
    model.load_state_dict(other.state_dict())
    assert_same_weights(model, other, tolerance=0, with_buffers=False)
    model.load_state_dict(first_only)
    assert_same_weights(model, plain, tolerance=0, with_buffers=False)


@on_ranks(3)
def test_gathered_shows_and_edits_whole_weights(backend, kind):
    model, plain = pair(backend=backend, parameters=kind)
    with model.gathered(), torch.no_grad():
        assert torch.equal(model.blocks[1].up.weight, plain.blocks[1].up.weight)
        model.head.bias.zero_()
    assert_same_weights(model, plain)
    with model.gathered(writeback=True), torch.no_grad():
        model.blocks[1].up.weight[2] = 1 + rank()
        plain.blocks[1].up.weight[2] = 1
    train_both(model, plain)


@on_ranks(2)
def test_bf16_is_close_to_fp32_and_keeps_fp32_weights(backend):
    model, plain = pair(backend=backend, param_dtype="BF16")
    seen = []
    model.blocks[0].up.register_forward_hook(
        lambda layer, args, output: seen.append((layer.weight.dtype, output.dtype))
    )
    train_both(model, plain, tolerance=2e-2)
    assert set(seen) == {(torch.bfloat16, torch.bfloat16)}
    assert {piece.dtype for piece in model.parameters()} == {torch.float32}


@pytest.mark.core
@pytest.mark.parametrize("param_dtype", [None, "bf16"])
@pytest.mark.parametrize(("reduce_dtype", "expected"), [("fp32", (1 + 2**-10) / 2), ("bf16", 0.5)])
@on_ranks(2)
def test_reduce_dtype_means_the_same_everywhere(backend, param_dtype, reduce_dtype, expected):
    """Both ranks' gradients fit bf16. Their sum does not."""
    layer = torch.nn.Linear(4, 1, bias=False)
    model = ShardedModel(layer, backend=backend, param_dtype=param_dtype, reduce_dtype=reduce_dtype)
    model(torch.full((4,), 2**-10 if rank() else 1.0, device=device())).sum().backward()
    assert set(layer.weight.grad.flatten().tolist()) == {expected}
