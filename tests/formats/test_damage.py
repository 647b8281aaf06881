"""Missing, cut, overwritten and mixed files. ANYSHARD_TEST_MUTATIONS sets how long the fuzzing runs."""

import io
import json
import os
import pickle
import random
import re
import shutil
import zipfile

import pytest
import torch

from anyshard import ShardingError
from anyshard.formats.contents import in_memory
from anyshard.formats.detect import Hints, open_checkpoint
from anyshard.formats.manifest import MANIFEST, read_manifest
from formats.samples import DATA, Sample, assert_same_tensors, cli, flat_tensors, without_index

MUTATIONS = int(os.environ.get("ANYSHARD_TEST_MUTATIONS", 10))
SHARDED = {
    "fairscale_flat_w3": "checkpoint_last-shard{}.pt",
    "fairscale_noflat_w2": "checkpoint_last-shard{}.pt",
    "dinov2_torch21_w3": "model_0000003.rank_{}.pth",
    "fsdp1_local_flat_torch21_w3": "model_0000003.rank_{}.pth",
    "fsdp1_ranks_torch24_w2": "model_world_size_2_rank_{}.pt",
    "fsdp2_ranks_torch26_w2": "optim_world_size_2_rank_{}.pt",
    "fsdp2_dcp_torch213_w2": "__{}_0.distcp",
}


def read_all(path, sample=None):
    contents = open_checkpoint(path, Hints(sample.build(), groups={"": sample.groups}) if sample else Hints())
    in_memory(contents.extras)
    return flat_tensors(contents)


def refusal(path, sample=None):
    with pytest.raises(ShardingError) as caught:
        read_all(path, sample)
    return str(caught.value)


def flip_a_weight(path, tensors):
    data = bytearray(path.read_bytes())
    words = (
        value.view(-1)[at : at + 2].numpy().tobytes() for value in tensors.values() for at in (0, value.numel() - 2)
    )
    data[next(at for word in words if len(word) == 8 and (at := data.find(word)) > 0)] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", SHARDED)
@pytest.mark.parametrize("harm", ["missing", "cut", "flipped"])
def test_a_harmed_file_is_refused_by_name(tmp_path, name, harm):
    sample = Sample(name)
    for rank in (0, sample.about["world_size"] - 1):
        path = sample.copy_to(tmp_path / str(rank)) / SHARDED[name].format(rank)
        if harm == "missing":
            path.unlink()
        elif harm == "cut":
            path.write_bytes(path.read_bytes()[:-100])
        else:
            flip_a_weight(path, {k: v for k, v in sample.expected.items() if "weight" in k})
        assert f"{path.name}' is {'missing' if harm == 'missing' else 'damaged'}" in refusal(path.parent, sample)


@pytest.mark.parametrize(
    ("change", "about"),
    [
        (lambda saved: saved["optimizer_history"][0].update(num_updates=4), "'optimizer_history.num_updates'"),
        (lambda saved: saved["last_optimizer_state"]["state"][2]["step"].add_(1), "step counts"),
        (lambda saved: saved["model"].pop("position"), "having 'position'"),
    ],
)
def test_shards_of_different_saves_are_refused_even_for_weights(tmp_path, change, about):
    path = Sample("fairscale_flat_w3").copy_to(tmp_path) / "checkpoint_last-shard1.pt"
    saved = torch.load(path)
    change(saved)
    torch.save(saved, path)
    message = cli("convert", path, tmp_path / "w.safetensors", status=2)
    assert path.name in message and about in message


@pytest.mark.parametrize("name", ["fairscale_flat_w3", "dinov2_torch21_w3"])
def test_one_ranks_file_under_anothers_name_is_refused(tmp_path, name):
    folder = Sample(name).copy_to(tmp_path)
    shutil.copyfile(folder / SHARDED[name].format(0), folder / SHARDED[name].format(2))
    assert re.search("not shards of one save|two are of one rank", refusal(folder, Sample(name)))


def test_no_manifest_or_index_leads_out_of_its_folder(tmp_path):
    ours = shutil.copytree(DATA / "version1", tmp_path / "ours")
    manifest = read_manifest(ours)
    name = next(iter(manifest["files"]))
    shutil.move(ours / name, tmp_path / name)
    for outside in (f"../{name}", str(tmp_path / name)):
        (ours / MANIFEST).write_text(without_index(json.loads(json.dumps(manifest).replace(name, outside))))
        (tmp_path / "hf").mkdir(exist_ok=True)
        (tmp_path / "hf" / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": outside}}))
        for folder in (ours, tmp_path / "hf"):
            assert "not a file in its own folder" in refusal(folder)
    metadata = Sample("fsdp2_dcp_torch213_w2").copy_to(tmp_path) / ".metadata"
    metadata.write_bytes(metadata.read_bytes().replace(b"__1_0.distcp", b"../_0.distcp"))
    assert "not a file in its own folder" in refusal(metadata)


def with_pickle(path, change):
    """With fresh checksums, so that the change reaches the code behind them."""
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith("data.pkl") else old.read(name))


def doubled(times):
    value = [0]
    for _ in range(times):
        value = [value, value]
    return pickle.dumps(value, 2)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\x80\x02" + b"]" * 100_000 + b"a" * 99_999 + b".", "nested more than 60 deep"),
        (b"\x80\x02})" + b"\x85" * 100_000 + b"Ns.", "a key of more than 256 items"),
        (doubled(50), "repeats more than"),
        (b"\x80\x02\x8e" + (1 << 62).to_bytes(8, "little") + b".", "cut short"),
        (b"\x80\x02\x8b" + (2000).to_bytes(4, "little") + bytes(2000) + b".", "an integer of more than"),
        (b"\x80\x02}r\xff\xff\xff\xff.", "holds no state dict"),
    ],
    ids=["deep", "deep key", "doubling", "long bytes", "long integer", "far memo"],
)
def test_pickles_past_the_limits_are_refused(tmp_path, data, message):
    torch.save({}, tmp_path / "a.pt")
    with_pickle(tmp_path / "a.pt", lambda _: data)
    assert message in refusal(tmp_path / "a.pt")


def test_other_sizes_past_the_limits_are_refused(tmp_path):
    torch.save({"w": torch.zeros(1).expand(1 << 40)}, tmp_path / "a.pt")
    assert "repeats more than" in refusal(tmp_path / "a.pt")
    (tmp_path / "a.safetensors").write_bytes((1 << 31).to_bytes(8, "little") + b"{}")
    assert "not with a header that fits" in refusal(tmp_path / "a.safetensors")
    (tmp_path / "a.rank_999999999.pt").touch()
    assert "past the limit of 65,536 ranks" in refusal(tmp_path / "a.rank_999999999.pt")
    (tmp_path / MANIFEST).write_text("[" * 200_000)
    assert "is damaged" in refusal(tmp_path)


def mutated(data, dice):
    data = bytearray(data)
    for _ in range(dice.choice((1, 1, 2, 8))):
        at, length = dice.randrange(len(data) or 1), dice.choice((1, 1, 1, 4, 30))
        source = dice.randrange(len(data) or 1)
        noise = (dice.randbytes(length), b"\xff" * length, bytes(length), data[source : source + length], b"")
        data[at : at + length] = dice.choice(noise)
    return bytes(data)


def mutated_tree(tree, dice):
    if not isinstance(tree, (dict, list)) or not tree or dice.random() < 0.1:
        return dice.choice([None, -1, 0, 3, 1 << 70, 0.5, "x", [], {}, [[]], {"$": "stored"}, True])
    key = dice.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    tree[key] = mutated_tree(tree[key], dice)
    return tree


def fuzz_target(name, folder):
    if name == "anyshard":
        return shutil.copytree(DATA / "version1", folder / "ours"), None
    if name == "old.pt":
        torch.save(Sample("mmcv_torch113").weights, folder / name, _use_new_zipfile_serialization=False)
    elif name == "a.safetensors":
        cli("convert", Sample("fairscale_flat_w3").folder, folder / name)
    else:
        return Sample(name).copy_to(folder), Sample(name)
    return folder, None


@pytest.mark.parametrize(
    "name", ["anyshard", "old.pt", "a.safetensors", "fairscale_full_w3", "fsdp1_dcp_torch20_w2", *SHARDED]
)
def test_a_mutated_file_is_read_or_refused_and_checksums_let_no_change_through(tmp_path, name):
    folder, sample = fuzz_target(name, tmp_path)
    files, expected = sorted(path for path in folder.iterdir() if path.stat().st_size > 100), read_all(folder, sample)
    for seed in range(MUTATIONS):
        dice = random.Random(f"{name} {seed}")
        path, escapes_checksums = dice.choice(files), dice.random() < 0.7
        original = path.read_bytes()
        if escapes_checksums and path.name == MANIFEST:
            path.write_text(without_index(mutated_tree(read_manifest(folder), dice)))
        elif escapes_checksums and original.startswith(b"PK") and path.suffix != ".distcp":
            with_pickle(path, lambda data, dice=dice: mutated(data, dice))
        else:
            escapes_checksums = path.name in (".metadata", "old.pt", "a.safetensors")
            path.write_bytes(mutated(original, dice))
        try:
            found = read_all(folder, sample)
        except ShardingError as error:
            assert str(folder) in str(error) or "The checkpoint" in str(error), seed
        else:
            if not escapes_checksums:
                assert_same_tensors(found, expected)
        path.write_bytes(original)
