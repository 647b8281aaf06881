"""What trainers put in a torch.save file, and how the folders around it look."""

import argparse
import collections
import os
import pickle
import random

import numpy
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from anyshard import ShardingError
from anyshard.formats.contents import in_memory
from anyshard.formats.detect import Hints, open_checkpoint
from anyshard.formats.foreign.assembled import from_boxes
from formats.samples import Sample, assert_same_tensors, cli, report
from parity import TORCH


def small():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))


def opened(folder, value, hints=None, **options):
    torch.save(value, folder / "saved.pt", **options)
    return open_checkpoint(folder / "saved.pt", hints or Hints())


def stepped(optimizer):
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    return optimizer


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.mark.parametrize(
    "arrange",
    [
        lambda model: model.state_dict(),
        lambda model: model,
        lambda model: {"state_dict": prefixed("module.", model.state_dict()), "meta": {"mmengine_version": "0.10"}},
        lambda model: {"model": prefixed("_orig_mod._checkpoint_wrapped_module.", model.state_dict())},
        lambda model: {"state": {"model": model.state_dict()}, "rng": {"cpu": torch.get_rng_state()}},
        lambda model: {"my_net": model.state_dict(), "best": torch.tensor(0.5), "rng": {"cpu": torch.get_rng_state()}},
    ],
)
@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 5}])
def test_weights_are_found_under_their_plain_names(tmp_path, arrange, options):
    assert_same_tensors(in_memory(opened(tmp_path, arrange(small()), **options).tensors), small().state_dict())


def test_several_state_dicts_keep_their_keys_and_can_be_selected(tmp_path):
    state = small().state_dict()
    assert list(opened(tmp_path, {"G": state, "D": state}).tensors) == [*prefixed("G.", state), *prefixed("D.", state)]
    for saved, child in (
        ({"teacher": prefixed("net.", state)}, "teacher.net"),
        ({"model": {"w": torch.ones(1)}, "ema": state}, "ema"),
    ):
        torch.save(saved, tmp_path / "saved.pt")
        cli("convert", tmp_path / "saved.pt", tmp_path / "child.pt", "--select", child)
        assert_same_tensors(torch.load(tmp_path / "child.pt")["model"], state)


class RunsCode:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def test_unknown_classes_are_inert_and_do_not_block_the_weights(tmp_path):
    config = argparse.Namespace(lr=0.1, child=argparse.Namespace())
    config.child.parent = config
    contents = opened(tmp_path, {"model": small().state_dict(), "cfg": config, "hook": RunsCode(tmp_path / "ran")})
    child = {"__class__": "argparse.Namespace", "state": {"parent": {"__class__": "argparse.Namespace"}}}
    assert contents.extras[0]["cfg"] == {"__class__": "argparse.Namespace", "state": {"lr": 0.1, "child": child}}
    for name in ("out", "out.pt"):
        cli("convert", tmp_path / "saved.pt", tmp_path / name)
        assert report("diff", tmp_path / "saved.pt", tmp_path / name)["same"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_plain_values_come_back_as_they_were(tmp_path, protocol):
    extra = {
        "numbers": [0, 255, 65536, -1, 1 << 70, 0.5, float("inf"), 2j, None, True],
        "text": ("é\ud800" * 200, b"\xff\x00", b"", tmp_path),
        "containers": [{1, 2}, frozenset("a"), collections.Counter({3: 1}), {(1, 2): 3}, torch.float16],
        "numpy": [numpy.float64(0.1), numpy.int16(-3), numpy.bool_(True)],
    }
    array = numpy.asfortranarray(numpy.arange(6, dtype="uint32").reshape(2, 3))
    opened(tmp_path, {"model": small().state_dict(), **extra, "array": array}, pickle_protocol=protocol)
    cli("convert", tmp_path / "saved.pt", tmp_path / "out")
    (found,) = open_checkpoint(tmp_path / "out", Hints()).extras
    assert numpy.array_equal(found.pop("array"), array) and found == extra
    assert "became lists, dicts or text" in cli("convert", tmp_path / "out", tmp_path / "out.pt")
    assert torch.load(tmp_path / "out.pt", weights_only=TORCH >= (2, 0))["extra"]["array"] == array.tolist()


def test_an_order_that_only_the_user_knows_is_never_guessed(tmp_path):
    """In the model's order these indices fit one way only, and that way is wrong."""
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(11)))
    parameters = dict(sorted(model.named_parameters()))
    optimizer = stepped(torch.optim.Adam(parameters.values()))
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    with pytest.raises(ShardingError, match="--groups"):
        opened(tmp_path, saved, Hints(model))
    state = opened(tmp_path, saved, Hints(groups={"": [list(parameters)]})).optimizers[""].state
    assert torch.equal(state["10.weight"]["exp_avg"].whole(), optimizer.state[model[10].weight]["exp_avg"])


def test_shapes_that_settle_the_match_need_no_groups(tmp_path):
    first, second = nn.Linear(2, 3), nn.Linear(4, 5)
    optimizers = {
        "a": stepped(torch.optim.Adam([first.bias, first.weight])),
        "b": stepped(torch.optim.SGD(second.parameters(), 1, 0.9)),
    }
    saved = {
        "model": nn.Sequential(first, second).state_dict(),
        "optimizer": {k: o.state_dict() for k, o in optimizers.items()},
    }
    found = opened(tmp_path, saved).optimizers
    assert {key: record.groups[0]["params"] for key, record in found.items()} == {
        "a": ["0.bias", "0.weight"],
        "b": ["1.weight", "1.bias"],
    }


def test_names_that_torch_saved_beside_the_indices_are_used(tmp_path):
    model = small()
    names, parameters = zip(*reversed(list(model.named_parameters())))
    optimizer = stepped(torch.optim.Adam([{"params": list(parameters), "param_names": list(names)}]))
    record = opened(tmp_path, {"model": model.state_dict(), "optimizer": optimizer.state_dict()}).optimizers[""]
    assert torch.equal(record.state["0.bias"]["exp_avg"].whole(), optimizer.state[model[0].bias]["exp_avg"])


@pytest.mark.parametrize("make", [torch.eye(2).to_sparse, lambda: torch.empty(2, device="meta")])
def test_a_tensor_that_cannot_be_read_is_refused_by_name(tmp_path, make):
    with pytest.raises(ShardingError, match="'odd' are sparse"):
        opened(tmp_path, {"plain": torch.ones(1), "odd": make()})


def test_of_several_saves_only_the_marked_one_is_chosen(tmp_path):
    for step in (1, 2):
        torch.save({"state_dict": small().state_dict(), "meta": {"iter": step}}, tmp_path / f"iter_{step}.pth")
    with pytest.raises(ShardingError, match=r"several checkpoints: 'iter_1.pth', 'iter_2.pth'"):
        open_checkpoint(tmp_path, Hints())
    (tmp_path / "last_checkpoint").write_bytes(b"\xef\xbb\xbf/gone/work_dir/iter_1.pth\r\n")
    assert open_checkpoint(tmp_path, Hints()).extras == [{"meta": {"iter": 1}}]


def test_file_names_may_have_any_letter_case_and_padded_ranks(tmp_path):
    sample = Sample("fairscale_flat_w3")
    for rank, path in enumerate(sorted(sample.folder.iterdir())):
        (tmp_path / f"Run 7 é-SHARD{rank:02}.PT").write_bytes(path.read_bytes())
    assert report("diff", tmp_path, sample.folder)["same"]


def test_a_bare_pickle_is_named_as_such(tmp_path):
    for data in (pickle.dumps({"a": 1}), b""):
        (tmp_path / "model.pt").write_bytes(data)
        assert "is not a file that torch.save wrote" in cli("inspect", tmp_path, status=2)


def test_a_lora_rank_in_the_name_is_no_shard(tmp_path):
    for rank in (8, 16):
        torch.save({"lora_A.weight": torch.ones(rank, 2)}, tmp_path / f"lora_rank{rank}.pt")
    assert open_checkpoint(tmp_path / "lora_rank16.pt", Hints()).tensors["lora_A.weight"].shape == (16, 2)
    with pytest.raises(ShardingError, match="is missing"):
        open_checkpoint(tmp_path, Hints())


def test_one_ranks_unmarked_pieces_are_not_taken_for_weights(tmp_path):
    pieces = {
        name: tensor.flatten()[: 0 if name.startswith("2") else None] for name, tensor in small().state_dict().items()
    }
    saved = {"state_dict": prefixed("_fsdp_wrapped_module.", pieces)}
    with pytest.raises(ShardingError, match=r"only one rank's pieces\. Pass --model"):
        opened(tmp_path, saved)
    with pytest.raises(ShardingError, match="only some ranks' pieces"):
        opened(tmp_path, saved, Hints(small()))


def test_a_trainers_optimizer_is_read_beside_its_weights(tmp_path):
    model = small()
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    optimizer = stepped(torch.optim.Adam(model.parameters()))
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    # safetensors sorts the names, so only the model has their order.
    with pytest.raises(ShardingError, match="without --model"):
        open_checkpoint(tmp_path, Hints(groups="model-order"))
    state = open_checkpoint(tmp_path, Hints(model, groups="model-order")).optimizers[""].state
    assert torch.equal(state["1.bias"]["exp_avg"].whole(), optimizer.state[model[1].bias]["exp_avg"])


def test_tensors_cut_along_any_dimensions_are_read_in_any_range(tmp_path):
    whole, dice = torch.arange(7 * 5 * 3.0).view(7, 5, 3), random.Random(0)
    corners = [(0, 0, 0), (0, 2, 0), (4, 0, 0), (4, 0, 1)]
    parts = [whole[:4, :2], whole[:4, 2:], whole[4:, :, :1], whole[4:, :, 1:]]
    boxes = list(zip(corners, opened(tmp_path, dict(zip("abcd", parts))).tensors.values()))
    joined = from_boxes((7, 5, 3), "float32", boxes)
    for start, stop in (sorted(dice.choices(range(106), k=2)) for _ in range(30)):
        assert torch.equal(joined.read(start, stop), whole.view(-1)[start:stop])
    assert from_boxes((7, 5, 3), "float32", boxes[1:]) is None
    with pytest.raises(ValueError, match="overlap"):
        from_boxes((7, 5, 3), "float32", [*boxes[:3], ((4, 0, 0), boxes[3][1])])
