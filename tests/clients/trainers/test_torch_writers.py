"""What torch's other storage writers and Lightning's Fabric really write, on three ranks."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning.fabric.strategies.model_parallel import _save_checkpoint
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.fsdp import fully_shard

from anyshard import ShardingError
from anyshard.formats.contents import in_memory
from anyshard.formats.detect import Hints, open_checkpoint
from formats.samples import CODE, assert_same_tensors, cli, flat_tensors
from ranks import rank, run_on_ranks


def save(folder, kind):
    model = fully_shard(CODE["build"]())
    optimizer = torch.optim.AdamW(model.parameters())
    CODE["loss"](model, 0, rank()).backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments, "step": 1}
    if kind == "fabric":
        _save_checkpoint(folder, {"net": model, "adam": optimizer, "step": 1}, False, rank())
    elif kind == "shards":
        parts = {name: 1 + index % 3 for index, name in enumerate(weights)}
        dcp.save(weights, storage_writer=dcp.HuggingFaceStorageWriter(str(folder), parts, save_distributed=True))
    elif kind == "no collectives":
        dcp.save(state, checkpoint_id=folder, use_collectives=False)
    else:
        options = (
            {"serialization_format": SerializationFormat.SAFETENSORS}
            if "safe" in kind
            else {"_extensions": [ZStandard()]}
        )
        writer = dcp.FileSystemWriter(folder, single_file_per_rank="each" not in kind, thread_count=2, **options)
        dcp.save(state, storage_writer=writer)
    weights, moments = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
    expected = {f"model/{name}": tensor for name, tensor in weights.items()}
    for name, fields in moments["state"].items() if kind != "shards" else ():
        expected |= {f"optim/{name}/{key}": value for key, value in fields.items()}
    return expected


@pytest.mark.parametrize("kind", ["safetensors", "safetensors, a file each", "zstd", "no collectives", "fabric"])
def test_everything_is_read(tmp_path, kind):
    expected = run_on_ranks(3, save, tmp_path / "run", kind)[0]
    cli("convert", tmp_path / "run", tmp_path / "out")
    contents = open_checkpoint(tmp_path / "out", Hints())
    assert_same_tensors(flat_tensors(contents), expected)
    assert in_memory(contents.extras) == [{"step": 1}]


def test_shards_in_several_parts_are_read_unless_any_file_or_rank_is_lost(tmp_path):
    expected = run_on_ranks(3, save, tmp_path / "run", "shards")[0]
    assert_same_tensors(flat_tensors(open_checkpoint(tmp_path / "run", Hints())), expected)
    files = sorted((tmp_path / "run").iterdir())
    for lost in [*([file] for file in files), files[-3:], files[3:]]:
        for file in lost:
            file.rename(tmp_path / file.name)
        for hints in (Hints(), Hints(CODE["build"]())):
            with pytest.raises(ShardingError, match=r"is missing|are lost"):
                open_checkpoint(tmp_path / "run", hints)
        for file in lost:
            (tmp_path / file.name).rename(file)
