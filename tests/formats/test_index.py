"""The manifest's index: a rank's work in a load follows what it reads, and not how many ranks wrote."""

import json
import random
import sys
import zlib

import pytest
import torch
from torch import nn

from anyshard import ShardedModel, ShardingError
from anyshard.formats import index, writer
from anyshard.formats.detect import Hints, open_checkpoint
from anyshard.formats.manifest import MANIFEST
from formats.samples import DATA, assert_same_tensors, flat_tensors, without_index
from formats.test_damage import MUTATIONS, mutated_tree
from ranks import from_all, on_ranks, rank

WEIGHT = torch.arange(4096.0)


def write(folder, edges):
    """As ranks would that have the elements between those edges, and an extra each."""
    save_id = writer.new_save_id()
    writer.prepare(folder)
    for number, (start, stop) in enumerate(zip(edges, edges[1:])):
        share = writer.Share(save_id, number)
        share.index["tensors"]["weight"] = share.add_range("weight", (64, 64), start, WEIGHT[start:stop])
        share.index["extras"] = [share.encode(torch.full((40,), number), "extra")]
        share.index.update(names={"weight": "weight"}, omitted=[], module_state={})
        share.write(folder)
    writer.commit(folder, save_id, len(edges) - 1)


def test_any_range_is_found_among_uneven_and_empty_ones(tmp_path):
    edges = [0, 7, 107, 207, 207, 307, 407, 408, 2000, 4096]
    write(tmp_path, edges)
    tensor = open_checkpoint(tmp_path, Hints()).tensors["weight"]
    points = sorted({min(max(edge + step, 0), 4096) for edge in edges for step in (-1, 0, 1)})
    for start, stop in ((start, stop) for start in points for stop in points if start <= stop):
        assert torch.equal(tensor.read(start, stop), WEIGHT[start:stop])


@on_ranks(4)
def test_one_rank_lists_the_folder_and_each_opens_and_parses_only_its_share(tmp_path):
    if rank() == 0:
        write(tmp_path, range(0, 4097, 128))
    from_all(None)
    events, parsed, loads = [], [], json.loads
    watched = ("open", "os.listdir", "os.scandir")
    sys.addaudithook(lambda event, arguments: event in watched and events.append((event, str(arguments[0]))))
    json.loads = lambda text: (parsed.append(text), loads(text))[1]
    built = ShardedModel(nn.Linear(64, 64, bias=False, device="meta"), init=tmp_path)
    loaded = ShardedModel(nn.Linear(64, 64, bias=False))
    assert loaded.load(tmp_path)[0] == 0
    touched = {(event, path) for event, path in events if path.startswith(str(tmp_path))}
    listings = [path for event, path in touched if event != "open"]
    assert len(listings) == (rank() == 0)  # to look for another tool's save
    touched = [each for each in touched if each[0] == "open"]
    files = {int(path.rpartition("rank")[2].partition(".")[0]) for _, path in touched if path.endswith("safetensors")}
    assert files == {0, *range(8 * rank(), 8 * rank() + 8)}  # the first has the extra
    assert sum(text.count(b'"offset"') for text in parsed if isinstance(text, bytes)) == 1
    for model in (built, loaded):
        assert torch.equal(model.state_dict()["weight"].cpu().flatten(), WEIGHT)


def test_the_index_adds_to_what_earlier_releases_read_and_changes_none_of_it():
    """This folder must never be rewritten."""
    sealed = json.loads((DATA / "indexed" / MANIFEST).read_bytes())
    contents, old = open_checkpoint(DATA / "indexed", Hints()), open_checkpoint(DATA / "version1", Hints())
    assert index.read_index(DATA / "indexed")
    assert_same_tensors(flat_tensors(contents), flat_tensors(old))
    assert contents.extras == old.extras
    for manifest in (sealed, json.loads(index.seal(sealed["contents"]))):
        plain = json.loads(without_index(manifest["contents"]))
        assert {key: manifest[key] for key in plain} == plain and plain["contents"] == sealed["contents"]


def test_some_rank_finds_damage_anywhere_in_the_manifest(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "BLOCK_BYTES", 300)
    write(tmp_path, range(0, 4097, 1024))
    text = (tmp_path / MANIFEST).read_bytes()
    for at in range(text.index(b"\n"), len(text) - 1, 29):
        for harmed in (text[:at], text[:at] + bytes([text[at] ^ 1]) + text[at + 1 :]):
            (tmp_path / MANIFEST).write_bytes(harmed)
            with pytest.raises(ShardingError, match=f"{MANIFEST}' is damaged"):
                for turn in range(3):
                    open_checkpoint(tmp_path, Hints(turn=(turn, 3)))


def test_a_mutated_outline_is_read_or_refused(tmp_path):
    write(tmp_path, range(0, 4097, 1024))
    first_line, text = (tmp_path / MANIFEST).read_bytes().split(b"\n", 1)
    start = json.loads(first_line[:-1] + b"}")["index"][0]
    for seed in range(20 * MUTATIONS):
        outline = json.dumps(mutated_tree(json.loads(text[start:-1]), random.Random(seed))).encode()
        pointer = b"[%d,%d,%d],\n" % (start, len(outline), zlib.crc32(outline))
        (tmp_path / MANIFEST).write_bytes(first_line.partition(b"[")[0] + pointer + text[:start] + outline + b"}")
        try:
            flat_tensors(open_checkpoint(tmp_path, Hints()))
        except ShardingError as error:
            assert str(tmp_path) in str(error), seed
