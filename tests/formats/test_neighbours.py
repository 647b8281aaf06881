"""Folders as scripts leave them: weights under any name, and other files beside them."""

import json
import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from anyshard.formats.contents import in_memory
from anyshard.formats.detect import Hints, open_checkpoint
from formats.samples import Sample, assert_same_tensors, cli, flat_tensors, report, snapshot

WEIGHTS, OTHERS = {"fc.weight": torch.ones(2, 3)}, {"fc.weight": torch.zeros(2, 3)}


def weights_in(path):
    return in_memory(open_checkpoint(path, Hints()).tensors)


def trained(*widths):
    """The state dicts of a model and of its optimizer."""
    model = nn.Sequential(*map(nn.Linear, widths, widths[1:]))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(2, widths[0])).sum().backward()
    optimizer.step()
    return model.state_dict(), optimizer.state_dict()


def assert_has(path, weights, optimizer):
    expected = {f"model/{name}": tensor for name, tensor in weights.items()}
    for name, state in zip(weights, optimizer["state"].values() if optimizer else ()):
        expected |= {f"optim/{name}/{key}": value for key, value in state.items()}
    assert_same_tensors(flat_tensors(open_checkpoint(path, Hints())), expected)


@pytest.mark.parametrize("name", ["best.model", "w.json", "sampler.pt", "custom_checkpoint_0.pkl", "Optimizer.pt"])
def test_named_weights_are_read_whatever_their_name(tmp_path, name):
    torch.save({"model": WEIGHTS, "epoch": 3}, tmp_path / name)
    assert_same_tensors(weights_in(tmp_path / name), WEIGHTS)
    save_file(OTHERS, tmp_path / "model.safetensors")
    assert_same_tensors(weights_in(tmp_path / name), WEIGHTS)
    assert_same_tensors(weights_in(tmp_path / "model.safetensors"), OTHERS)


def test_a_whole_checkpoint_may_be_named_after_its_optimizer(tmp_path):
    weights, optimizer = trained(3, 4)
    torch.save({"model": weights, "optimizer": optimizer}, tmp_path / "optimizer.pt")
    assert_has(tmp_path, weights, optimizer)
    save_file(OTHERS, tmp_path / "model.safetensors")
    assert_has(tmp_path / "optimizer.pt", weights, optimizer)
    assert_has(tmp_path / "model.safetensors", OTHERS, None)


@pytest.mark.parametrize("sample", ["deepspeed_zero2_w2", "accelerate_fsdp1_sharded_w2", "accelerate_fsdp2_full_w2"])
@pytest.mark.parametrize("name", ["model.safetensors", "adapter_model.safetensors", "model_1.safetensors"])
def test_a_named_copy_beside_a_trainers_save_is_the_one_that_is_read(tmp_path, sample, name):
    folder = Sample(sample).copy_to(tmp_path)
    save_file(WEIGHTS, folder / name)
    cli("convert", folder / name, tmp_path / "out.safetensors")
    assert_same_tensors(load_file(tmp_path / "out.safetensors"), WEIGHTS)
    assert_same_tensors(weights_in(folder), Sample(sample).weights)


@pytest.mark.parametrize("named", ["", "scheduler.pt"])
@pytest.mark.parametrize("output", ["model.safetensors", "scheduler.pt", "rng_state_1.pth"])
def test_no_output_replaces_a_file_of_the_source(tmp_path, named, output):
    folder = Sample("trainer_fsdp1_full_w2").copy_to(tmp_path)
    before = snapshot(folder)
    for options in ((), ("--weights-only",)):
        assert "is the source" in cli("convert", folder / named, folder / output, *options, status=2)
    assert snapshot(folder) == before


def test_an_optimizer_goes_with_the_model_that_it_fits(tmp_path):
    (teacher, _), (student, optimizer), (critic, second) = trained(5, 6), trained(3, 4), trained(7, 8)
    save_file(teacher, tmp_path / "model.safetensors")
    save_file(student, tmp_path / "model_1.safetensors")
    torch.save(optimizer, tmp_path / "optimizer.bin")
    assert_has(tmp_path, teacher, None)
    assert "optimizer.bin" in report("inspect", tmp_path)["left_out"]
    save_file(critic, tmp_path / "model_2.safetensors")
    torch.save(second, tmp_path / "optimizer_1.bin")
    for name in ("model_1.safetensors", "optimizer.bin"):
        assert_has(tmp_path / name, student, optimizer)
    for name in ("model_2.safetensors", "optimizer_1.bin"):
        assert_has(tmp_path / name, critic, second)


def test_an_optimizer_that_fits_two_models_goes_with_neither(tmp_path):
    (teacher, _), (student, optimizer) = trained(3, 4), trained(3, 4)
    save_file(teacher, tmp_path / "model.safetensors")
    save_file(student, tmp_path / "model_1.safetensors")
    torch.save(optimizer, tmp_path / "optimizer.bin")
    assert_has(tmp_path, teacher, None)
    assert "Nothing says which" in cli("convert", tmp_path, tmp_path / "out")
    assert "Nothing says which" in cli("inspect", tmp_path / "optimizer.bin", status=2)


def test_one_model_keeps_both_of_its_optimizers(tmp_path):
    weights, _ = trained(3, 4, 5)
    save_file(weights, tmp_path / "model.safetensors")
    torch.save(trained(3, 4)[1], tmp_path / "optimizer.bin")
    torch.save(trained(4, 5)[1], tmp_path / "optimizer_1.bin")
    found = open_checkpoint(tmp_path / "optimizer_1.bin", Hints()).optimizers
    assert [sorted(each.state) for each in found.values()] == [["0.bias", "0.weight"], ["1.bias", "1.weight"]]


@pytest.mark.parametrize("name", ["model-0000{}-of-00002 (1)", "model_0000{}-of-00002", "Model.0000{}_OF_00002"])
def test_a_renamed_part_is_no_whole_model(tmp_path, name):
    first, second = (tmp_path / f"{name.format(number)}.safetensors" for number in (1, 2))
    save_file(WEIGHTS, first)
    for path in (tmp_path, first):
        assert f"{second.name}' is missing" in cli("inspect", path, status=2)
    save_file({"fc.bias": torch.ones(2)}, second)
    assert list(weights_in(first)) == ["fc.weight", "fc.bias"]


def test_epochs_are_no_parts(tmp_path):
    torch.save(WEIGHTS, tmp_path / "epoch-3-of-10.pt")
    assert_same_tensors(weights_in(tmp_path), WEIGHTS)
    torch.save(OTHERS, tmp_path / "epoch-4-of-10.pt")
    assert_same_tensors(weights_in(tmp_path / "epoch-3-of-10.pt"), WEIGHTS)
    assert "epoch-4-of-10.pt" in cli("inspect", tmp_path, status=2)


@pytest.mark.parametrize("weights", ["model.safetensors", "net.pt"])
@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("scaler.pkl", pickle.dumps({"mean": [0.5]})),
        ("data.index.json", b'{"documents": []}'),
        ("points.pt.index.json", b"[1, 2]"),
        ("search.index.json", b"{}\n{}\n"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_tools_files_do_not_get_in_the_way(tmp_path, weights, name, data):
    (torch.save if weights.endswith(".pt") else save_file)(WEIGHTS, tmp_path / weights)
    (tmp_path / name).write_bytes(data)
    for path in (tmp_path, tmp_path / weights):
        assert_same_tensors(weights_in(path), WEIGHTS)


def test_files_that_want_one_key_of_the_extra_are_all_kept(tmp_path):
    torch.save({"model": WEIGHTS, "scheduler": "inner", "epoch": 1}, tmp_path / "net.pt")
    torch.save({"last_epoch": 2}, tmp_path / "scheduler.pt")
    (tmp_path / "trainer_state.json").write_text(json.dumps({"epoch": 3}))
    contents = open_checkpoint(tmp_path, Hints())
    beside = {"scheduler.pt": {"last_epoch": 2}, "trainer_state": {"epoch": 3}}
    assert contents.extras == [{"scheduler": "inner", "epoch": 1, **beside}] and "scheduler.pt" in contents.notes[0]


@pytest.mark.parametrize("spell", [str, str.upper, str.title])
def test_letter_case_does_not_change_which_copy_is_preferred(tmp_path, spell):
    save_file(WEIGHTS, tmp_path / spell("model.safetensors"))
    save_file(OTHERS, tmp_path / spell("adapter_model.safetensors"))
    torch.save(OTHERS, tmp_path / spell("pytorch_model.bin"))
    assert_same_tensors(weights_in(tmp_path), WEIGHTS)


def test_a_distributed_checkpoint_names_the_one_beside_it(tmp_path):
    for name in ("model", "optim", "model2"):
        cli("convert", Sample("deepspeed_zero2_w2").folder, tmp_path / name, "--to", "dcp", "--weights-only")
    message = cli("convert", tmp_path / "model", tmp_path / "out")
    assert "optim'" in message and "model2" not in message


def test_a_stale_latest_is_pointed_out(tmp_path):
    sample = Sample("deepspeed_zero2_w2")
    folder = sample.copy_to(tmp_path)
    shutil.copytree(folder / "global_step3", folder / "global_step10")
    assert "'global_step10' is a later step" in cli("convert", folder, tmp_path / "out")
    (folder / "latest").write_text("global_step2")
    assert "'global_step2', which is not beside it" in cli("inspect", folder, status=2)
    assert_same_tensors(flat_tensors(open_checkpoint(folder / "global_step3", Hints())), sample.expected)
    save_file(WEIGHTS, folder / "model.safetensors")
    assert "'global_step2', which is not beside it" in cli("convert", folder, tmp_path / "out")


def test_weights_convert_beside_an_optimizer_that_cannot_be_matched(tmp_path):
    weights, optimizer = trained(4, 4, 4)
    torch.save(weights, tmp_path / "net.pt")
    torch.save(optimizer, tmp_path / "optimizer.pt")
    assert "An optimizer is left out" in cli("convert", tmp_path / "net.pt", tmp_path / "out")
    assert_has(tmp_path / "out", weights, None)
    assert "is the source" in cli("convert", tmp_path / "net.pt", tmp_path / "optimizer.pt", status=2)
    assert "--groups" in cli("convert", tmp_path / "optimizer.pt", tmp_path / "out", status=2)
    cli("convert", tmp_path / "net.pt", tmp_path / "out", "--groups", "model-order")
    assert_has(tmp_path / "out", weights, optimizer)
