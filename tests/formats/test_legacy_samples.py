"""Real checkpoints of the old backends, against what the live models held when they were written."""

import json

import pytest
import torch
from safetensors.torch import load_file

from anyshard import ShardedModel, ShardingError
from anyshard.formats.detect import Hints, open_checkpoint
from formats.samples import CODE, RECOVERABLE, Sample, assert_same_tensors, cli, flat_tensors, report
from ranks import device, run_on_ranks

NEED_SHAPES = {name for name in RECOVERABLE if name.startswith(("dinov2", "fsdp1_local")) and "noshard" not in name}
NEED_MODEL = NEED_SHAPES | {"fairscale_full_w3"}
NEED_GROUPS = {name for name in RECOVERABLE if any(part in name for part in ("dinov2", "noflat", "_ranks_", "mmcv"))}


@pytest.fixture(params=RECOVERABLE)
def sample(request):
    return Sample(request.param)


@pytest.mark.core
def test_everything_comes_out_bit_for_bit(sample, tmp_path):
    cli("convert", sample.folder, tmp_path / "out", *sample.model_option, *sample.groups_option(tmp_path))
    contents = open_checkpoint(tmp_path / "out", Hints())
    assert_same_tensors(flat_tensors(contents), sample.expected)
    assert {frozenset(tie) for tie in contents.ties().items()} == {frozenset(t) for t in sample.about["tied"].items()}
    if sample.about["has_optimizer"]:
        for found, expected in zip(contents.optimizers[""].groups, sample.about["param_groups"]):
            assert sorted(found["params"]) == sorted(expected["params"])
            assert (found["lr"], found["weight_decay"]) == (expected["lr"], expected["weight_decay"])


def test_only_the_options_that_are_needed_are_asked_for(sample, tmp_path):
    options = []
    if sample.name in NEED_MODEL:
        assert "Pass --model" in cli("convert", sample.folder, tmp_path / "out", status=2)
        options += sample.model_option
    if sample.name in NEED_GROUPS:
        assert "Pass --groups" in cli("convert", sample.folder, tmp_path / "out", *options, status=2)
        options += ["--groups", "model-order", *sample.model_option]
    assert not (tmp_path / "out").exists()
    cli("convert", sample.folder, tmp_path / "out", *options)
    assert_same_tensors(flat_tensors(open_checkpoint(tmp_path / "out", Hints())), sample.expected)


def test_any_one_file_gives_the_weights_without_groups(sample, tmp_path):
    files = sorted(sample.folder.iterdir())
    for file in {files[0], files[-1]}:
        cli("convert", file, tmp_path / "w.safetensors", *(sample.model_option if sample.name in NEED_SHAPES else ()))
        weights = load_file(tmp_path / "w.safetensors")
        if sample.name == "mmcv_torch113":
            del weights["scratch"]  # only the model can tell that mmcv should have left it out
        assert_same_tensors(weights, sample.weights)


def test_inspect_needs_no_options_and_names_those_of_convert(sample):
    found = report("inspect", sample.folder, "--check")
    assert found["tensors"] and bool(found["needs"]) == (sample.name in NEED_MODEL | NEED_GROUPS)
    assert f"Format: {found['format']}" in cli("inspect", sample.folder)


def test_a_file_with_only_rank_0s_pieces_is_refused(tmp_path):
    message = cli("convert", Sample("fsdp2_mmcv_rank0_only_w2").folder, tmp_path / "w.safetensors", status=2)
    assert "iter_3.pth' has only one rank's pieces" in message


def test_unit_globs_and_groups_serve_in_place_of_the_model(tmp_path):
    sample = Sample("fairscale_full_w3")
    cli(
        "convert",
        sample.folder,
        tmp_path / "out",
        "--units",
        "blocks.*",
        "--units",
        "frozen",
        *sample.groups_option(tmp_path),
    )
    assert_same_tensors(flat_tensors(open_checkpoint(tmp_path / "out", Hints())), sample.expected)
    assert "pass --model too" in cli("convert", sample.folder, tmp_path / "no", "--units", "Block", status=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda groups: groups[:1], "It has 2 group(s), and 1 were given"),
        (lambda groups: [groups[0][::-1], groups[1]], "the state there has shape (37, 13)"),
        (lambda groups: [groups[0][1:], groups[1]], "Its group 0 has 7 parameter(s), and the given one has 6"),
        (lambda groups: [["embed.wieght", *groups[0][1:]], groups[1]], "Did you mean 'embed.weight'"),
        (lambda groups: [groups[0], [*groups[1][:-1], "norm.weight"]], "'norm.weight' more than once"),
        (lambda groups: groups[0], "must be a list of lists"),
    ],
)
def test_wrong_groups_are_refused(tmp_path, change, message):
    sample = Sample("mmcv_torch113")
    (tmp_path / "groups.json").write_text(json.dumps(change(sample.groups)))
    assert message in cli("convert", sample.folder, tmp_path / "out", "--groups", tmp_path / "groups.json", status=2)


def test_another_model_is_refused(tmp_path):
    flat, pair = Sample("fsdp1_local_flat_torch21_w3"), Sample("dinov2_torch21_w3")
    for sample, other in ((flat, pair), (pair, flat)):
        message = cli("convert", sample.folder, tmp_path / "w.safetensors", *other.model_option, status=2)
        assert "does not fit the model" in message


@pytest.mark.parametrize("factory", ["dinov2_torch21_w3", "mmcv_torch113"], ids=["whole model", "child alone"])
def test_a_selected_child_loads_strictly(tmp_path, factory):
    sample, out = Sample("dinov2_torch21_w3"), tmp_path / "backbone.safetensors"
    cli("convert", sample.folder, out, "--select", "teacher.backbone", *Sample(factory).model_option)
    child = CODE["TinyLM"]()
    child.load_state_dict(load_file(out), strict=True)
    assert torch.equal(child.head.weight, sample.weights["teacher.backbone.embed.weight"])


def adamw(model, sample):
    parameters = dict(model.named_parameters())
    return torch.optim.AdamW([{"params": [parameters[name] for name in group]} for group in sample.groups])


def resume_all(backend, names):
    for sample in map(Sample, names):
        plain = sample.build()
        with torch.no_grad():
            for tensor in plain.state_dict().values():
                tensor.zero_()
        model = ShardedModel(plain, backend=backend, units=["Block"])
        optimizer = adamw(model, sample) if sample.about["has_optimizer"] else None
        model.load(sample.folder, optimizer=optimizer)
        assert_same_tensors(model.state_dict(), sample.weights)
        if optimizer is not None:
            with torch.device(device()) if device().type == "cuda" else torch.enable_grad():
                CODE["loss"](model, 3).backward()
                optimizer.step()
                if "teacher_ema" in sample.about:
                    with model.gathered(writeback=True):
                        for teacher, student in zip(plain.teacher.parameters(), plain.student.parameters()):
                            teacher.data.lerp_(student.data, 1 - sample.about["teacher_ema"])
                loss = CODE["loss"](model, 4).item()
            tolerance = 1e-3 if "bf16" in sample.name else 1e-5  # without the optimizer's state, it is off by 9e-3
            assert loss == pytest.approx(sample.about["twin_losses_steps_0_to_4"][4], abs=tolerance), sample.name
    with pytest.raises(ShardingError, match="only one rank's pieces"):
        model.load(Sample("fsdp2_mmcv_rank0_only_w2").folder)


def test_a_live_model_resumes_from_each(sharding_backend):
    run_on_ranks(2, resume_all, sharding_backend, RECOVERABLE)
