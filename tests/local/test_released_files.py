"""Files that commit d82d4d4 wrote from pieces, on 3 ranks. With that commit's anyshard, `write()` makes them again."""

from pathlib import Path

import pytest
import torch
from torch.distributed import fsdp

from anyshard import ShardedModel, ShardingError
from anyshard.dropin import fairscale, fsdp1
from parity import TORCH, Block, Net, assert_same_weights, seeded, token_loss, train_both
from ranks import device, on_ranks, rank, run_on_ranks

FILES = Path(__file__).parents[1] / "data" / "pieces"
RANKS, STEPS = 3, 2


def small(block=Block, seed=0):
    return seeded(lambda: Net(block, depth=1), seed).to(device())


def adam(model):
    """A large eps lets it show a wrong gradient scale."""
    return torch.optim.Adam(model.parameters(), lr=0.1, eps=0.1)


def with_pieces(seed=0):
    return ShardedModel(small(seed=seed), parameters="local")


def in_fairscale(seed=0):
    return fairscale.FullyShardedDataParallel(
        small(lambda: fairscale.FullyShardedDataParallel(Block().to(device())), seed)
    )


def in_fsdp1(seed=0):
    return fsdp1.FullyShardedDataParallel(small(seed=seed), use_orig_params=True)


def trained(model, batches):
    optimizer = adam(model)
    for step in range(STEPS):
        sum(token_loss(model, step, index) / len(batches) for index in batches).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
    return model, optimizer


def write():
    for name in "raw", "fairscale", "dinov2":
        (FILES / name).mkdir(parents=True, exist_ok=True)
    model, optimizer = trained(with_pieces(), [rank()])
    model.save(FILES / "folder", optimizer=optimizer)
    torch.save(optimizer.state_dict(), FILES / "raw" / f"optimizer-{rank()}.pt")
    model, optimizer = trained(in_fairscale(), [rank()])
    whole = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    if rank() == 0:
        torch.save(whole, FILES / "fairscale_rank_0.pt")
    shard = {"weights": model.local_state_dict(), "meta": model.local_metadata_dict()}
    torch.save({**shard, "optimizer": optimizer.state_dict()}, FILES / "fairscale" / f"last-shard{rank()}.pt")
    model, optimizer = trained(in_fsdp1(), [rank()])  # and saved as DINOv2's own checkpointer does
    with model.state_dict_type(model, fsdp.StateDictType.LOCAL_STATE_DICT):
        shard = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "iteration": STEPS}
    torch.save(shard, FILES / "dinov2" / f"model_final.rank_{rank()}.pth")


def read(name):
    return torch.load(FILES / name, map_location="cpu", weights_only=False)


def assert_resumes(model, optimizer):
    plain, twin = trained(small(), range(RANKS))
    assert_same_weights(model, plain)
    train_both(model, plain, steps=[STEPS], optimizers=(optimizer, twin))


@pytest.mark.core
@pytest.mark.parametrize("name", ["folder", "fairscale", "fairscale_rank_0.pt", "dinov2"])
@on_ranks(2)
def test_each_opens_in_any_model_at_another_rank_count(name, kind):
    model = ShardedModel(small(seed=1), parameters=kind)
    model.load(FILES / name, optimizer=(optimizer := adam(model)))
    assert_resumes(model, optimizer)


@pytest.mark.core
@on_ranks(RANKS)
def test_raw_optimizer_files_open_on_pieces_and_move_on_from_there(backend, tmp_path):
    model = ShardedModel(small(seed=1), backend=backend)
    with pytest.raises(ShardingError, match=r"one rank's pieces.*parameters='local'.*model\.save"):
        adam(model).load_state_dict(read(f"raw/optimizer-{rank()}.pt"))
    pieces = with_pieces(1)
    pieces.load(FILES / "folder")
    (optimizer := adam(pieces)).load_state_dict(read(f"raw/optimizer-{rank()}.pt"))
    pieces.save(tmp_path, optimizer=optimizer)
    assert_resumes(pieces, optimizer)
    model.load(tmp_path, optimizer=(optimizer := adam(model)))
    assert_resumes(model, optimizer)


@on_ranks(RANKS)
def test_the_fairscale_drop_in_opens_its_shard_files():
    model, shard = in_fairscale(1), read(f"fairscale/last-shard{rank()}.pt")
    model.load_local_state_dict(shard["weights"])
    (optimizer := adam(model)).load_state_dict(shard["optimizer"])
    assert_resumes(model, optimizer)


@on_ranks(2)
def test_rank_0s_optimizer_dict_with_the_whole_state_opens_in_any_optimizer(kind):
    model, file = ShardedModel(small(seed=1), parameters=kind), read("fairscale_rank_0.pt")
    model.load_state_dict(file["model"])
    (optimizer := adam(model)).load_state_dict(file["optimizer"])
    assert_resumes(model, optimizer)


@pytest.mark.skipif(TORCH < (2, 13), reason="torch opens a pickled ShardedTensor only from its own release on")
@on_ranks(RANKS)
def test_the_fsdp1_drop_in_opens_dinov2s_shard_files():
    model, shard = in_fsdp1(1), read(f"dinov2/model_final.rank_{rank()}.pth")
    with model.state_dict_type(model, fsdp.StateDictType.LOCAL_STATE_DICT):
        model.load_state_dict(shard["model"])
    (optimizer := adam(model)).load_state_dict(shard["optimizer"])
    assert_resumes(model.module, optimizer)


if __name__ == "__main__":
    run_on_ranks(RANKS, write)
