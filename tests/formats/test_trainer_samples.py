"""What DeepSpeed, accelerate, Lightning and torch's other writers saved, against what the live models held."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from anyshard import ShardedModel, ShardingError
from anyshard.formats.contents import in_memory
from anyshard.formats.detect import Hints, open_checkpoint
from formats.samples import CODE, TRAINERS, Sample, assert_same_tensors, cli, flat_tensors, recoverable, report
from ranks import rank, run_on_ranks

SAMPLES = recoverable(TRAINERS)
ZERO2, ZERO3, TRAINER = map(Sample, ("deepspeed_zero2_w2", "deepspeed_zero3_w2", "trainer_fsdp1_full_w2"))


@pytest.fixture(params=SAMPLES)
def sample(request):
    return Sample(request.param)


def refusal(path, tmp_path, *options):
    message = cli("convert", path, tmp_path / "refused.safetensors", *options, status=2)
    assert not (tmp_path / "refused.safetensors").exists()
    return message


def edit(path, change):
    saved = torch.load(path, weights_only=False)
    change(saved)
    torch.save(saved, path)


def has(found, expected):
    return all(has(found[key], expected[key]) for key in expected) if isinstance(expected, dict) else found == expected


# The core needs no compiled package beyond torch's, since a GPU's machine may have no way to install one.
@pytest.mark.parametrize(
    "name", [name if "zstd" in name else pytest.param(name, marks=pytest.mark.core) for name in SAMPLES]
)
def test_everything_comes_out_bit_for_bit_with_no_options(name, tmp_path):
    sample = Sample(name)
    cli("convert", sample.folder, tmp_path / "out")
    contents = open_checkpoint(tmp_path / "out", Hints())
    assert_same_tensors(flat_tensors(contents), sample.expected)
    assert has(contents.extras[0] or {}, sample.about.get("extra", {}))
    if sample.about["has_optimizer"]:
        found = [(group["params"], group["lr"]) for group in contents.optimizers[""].groups]
        assert found == [(group["params"], group["lr"]) for group in sample.about["param_groups"]]


@pytest.mark.parametrize("kind", ["pt", "dcp"])
def test_torchs_formats_keep_the_optimizer_and_each_ranks_extra(tmp_path, kind):
    cli("convert", TRAINER.folder, tmp_path / "out", "--to", kind)
    found = report("diff", TRAINER.folder, tmp_path / "out")
    assert found["same"] and "not compared" not in str(found["notes"])


def test_any_one_file_means_the_whole_and_every_file_is_read_or_named(sample):
    whole = open_checkpoint(sample.folder, Hints())
    for path in sample.folder.rglob("*"):
        assert path.is_dir() or path in whole.files + whole.left_out
        found = open_checkpoint(path, Hints())
        if path.suffix == ".safetensors" and path in whole.left_out:  # a second copy of the weights, asked for by name
            assert path in found.files
        else:
            assert sorted(found.files) == sorted(whole.files) and found.optimizers.keys() == whole.optimizers.keys()


def test_a_missing_file_is_named_or_costs_nothing_but_itself(sample, tmp_path):
    folder = sample.copy_to(tmp_path)
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        path.rename(tmp_path / "aside")
        try:
            found = flat_tensors(open_checkpoint(folder, Hints()))
        except ShardingError as error:
            assert path.name in str(error) or "no weights" in str(error) or "--model" in str(error), path
        else:
            has_optimizer = path.name != "optimizer.bin"
            assert_same_tensors(found, {k: v for k, v in sample.expected.items() if has_optimizer or "model/" in k})
        (tmp_path / "aside").rename(path)


def test_what_an_output_lacks_is_named(tmp_path):
    message = cli("convert", TRAINER.folder, tmp_path / "w.safetensors")
    for words in ("left out: 'model.safetensors'", "the optimizer state", "'scheduler'", "without its optimizer"):
        assert words in message
    assert report("inspect", TRAINER.folder / "rng_state_0.pth")["left_out"] == ["model.safetensors"]


def test_an_export_in_a_trainers_folder_stands_alone(tmp_path):
    folder = Sample("accelerate_fsdp1_sharded_w2").copy_to(tmp_path)
    cli("convert", folder, folder / "export.safetensors")
    assert report("inspect", folder / "export.safetensors")["files"] == ["export.safetensors"]


def test_lightnings_lost_meta_file_is_noted(tmp_path):
    folder = Sample("lightning_trainer_fsdp2_w2").copy_to(tmp_path)
    (folder / "meta.pt").unlink()
    assert "meta.pt" in cli("convert", folder, tmp_path / "out")


def test_an_optimizer_belongs_to_the_weights_beside_it(tmp_path):
    folder = TRAINER.copy_to(tmp_path)
    (folder / "pytorch_model_fsdp.bin").unlink()
    assert_same_tensors(flat_tensors(open_checkpoint(folder / "model.safetensors", Hints())), TRAINER.expected)
    (folder / "optimizer.bin").write_bytes(b"")
    assert "optimizer.bin' is not a file that torch.save wrote" in cli("convert", folder, tmp_path / "out", status=2)
    assert "optimizer.bin" in cli("convert", folder, tmp_path / "w.safetensors")


@pytest.mark.parametrize("name", ["optimizer.bin", "rng_state_0.pth", "scheduler.pt"])
def test_training_state_alone_is_no_model_under_any_name(tmp_path, name):
    assert "but no weights" in refusal(shutil.copy(TRAINER.folder / name, tmp_path), tmp_path)
    assert "holds no state dict" in refusal(shutil.copy(TRAINER.folder / name, tmp_path / "a.pt"), tmp_path)


def test_a_second_model_goes_with_the_second_optimizer(tmp_path):
    first, second = Sample("accelerate_fsdp2_full_w2"), Sample("accelerate_fsdp1_sharded_w2")
    folder = first.copy_to(tmp_path)
    for name in ("pytorch_model_fsdp", "optimizer"):
        shutil.copytree(second.folder / f"{name}_0", folder / f"{name}_1")
    assert report("inspect", folder)["left_out"] == ["optimizer_1", "pytorch_model_fsdp_1"]
    assert_same_tensors(flat_tensors(open_checkpoint(folder, Hints())), first.expected)
    assert_same_tensors(flat_tensors(open_checkpoint(folder / "optimizer_1", Hints())), second.expected)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("experts_fsdp2_w2", "its own expert"),
        ("mixed_saves_deepspeed_zero2_w2", "step counts"),
        ("mixed_saves_fsdp2_w2", "last_epoch"),
        ("parts_one_no_index_w1", "model-00002-of-000003.safetensors' is missing"),
        ("parts_one_with_index_w1", "-of-000003.safetensors' is missing"),
    ],
)
def test_what_cannot_be_whole_is_refused_from_every_file(tmp_path, name, message):
    sample = Sample(name)
    for path in (sample.folder, *sample.folder.rglob("*")):
        assert message in refusal(path, tmp_path)
    assert message in refusal(sample.folder, tmp_path, *sample.model_option)


def test_tensor_parallel_parts_are_joined_by_the_models_shapes(tmp_path):
    sample, out = Sample("tensor_parallel_w2"), tmp_path / "w.safetensors"
    folder = sample.copy_to(tmp_path)
    for path in (folder, *folder.iterdir()):
        assert "Pass --model" in refusal(path, tmp_path)
        cli("convert", path, out, *sample.model_option)
        assert_same_tensors(load_file(out), sample.weights)
    assert "the model is another" in refusal(folder, tmp_path, *ZERO2.model_option)
    edit(folder / "consolidated.01.pth", lambda saved: saved["norm.bias"].add_(1))
    assert "differ in 'norm.bias'" in refusal(folder, tmp_path, *sample.model_option)
    (folder / "consolidated.01.pth").unlink()
    assert "'consolidated.01.pth' is missing" in refusal(folder, tmp_path, *sample.model_option)


@pytest.mark.parametrize("names", [("m-1-of-2.bin", "m-2-of-2.bin"), ("M-000-OF-02.fp16.PT", "M-001-OF-02.fp16.PT")])
def test_parts_are_found_however_they_are_numbered(tmp_path, names):
    for name, key in zip(names, "ab"):
        torch.save({key: torch.ones(2)}, tmp_path / name)
    assert list(open_checkpoint(tmp_path / names[1], Hints()).tensors) == ["a", "b"]
    (tmp_path / names[1]).unlink()
    # Alone it might be a whole save, as epoch-1-of-2.pt is.
    assert "no other file completes it" in cli("convert", tmp_path / names[0], tmp_path / "out")


def test_a_file_that_an_index_lists_is_a_part_whatever_its_name(tmp_path):
    for key in "ab":
        save_file({key: torch.ones(2)}, tmp_path / f"layer {key}.safetensors")
    homes = {key: f"layer {key}.safetensors" for key in "ab"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}), encoding="utf-8-sig")
    assert list(open_checkpoint(tmp_path / "layer b.safetensors", Hints()).tensors) == ["a", "b"]


def write_shards(folder, weights, ranks):
    for index in range(ranks):
        pieces = {name: tensor.chunk(ranks)[index] for name, tensor in weights.items()}
        starts = {name: [index * len(tensor.chunk(ranks)[0]), 0] for name, tensor in weights.items()}
        info = json.dumps({name: {"saved_offsets": start} for name, start in starts.items()})
        save_file(
            pieces, folder / f"shard-{index + 1:05}-model-00001-of-00001.safetensors", {"DCP_SHARDING_INFO": info}
        )


@pytest.mark.parametrize("ranks", [2, 4])
def test_the_loss_of_the_last_ranks_even_shards_does_not_pass(tmp_path, ranks):
    weights = {"up": torch.randn(32, 8), "down": torch.randn(8, 32), "mix": torch.randn(8, 8)}
    write_shards(tmp_path, weights, ranks)
    assert_same_tensors(in_memory(open_checkpoint(tmp_path, Hints()).tensors), weights)
    max(tmp_path.iterdir()).unlink()
    assert "Pass --model" in refusal(tmp_path, tmp_path)
    with pytest.raises(ShardingError, match=rf"shard-0000{ranks}-model-00001-of-00001\.safetensors' is missing"):
        open_checkpoint(tmp_path, Hints(torch.nn.ParameterDict({k: torch.nn.Parameter(v) for k, v in weights.items()})))


def test_a_buffer_may_differ_between_ranks_if_the_model_says_it_is_one(tmp_path):
    sample = Sample("fairscale_flat_w3")
    folder = sample.copy_to(tmp_path)
    edit(folder / "checkpoint_last-shard1.pt", lambda saved: saved["model"].update(own=torch.ones(2)))
    for index in (0, 2):
        edit(folder / f"checkpoint_last-shard{index}.pt", lambda saved: saved["model"].update(own=torch.zeros(2)))
    assert "whether 'own', which differs between ranks, is a buffer" in refusal(folder, tmp_path)
    model = sample.build()
    model.register_buffer("own", torch.ones(2))
    contents = open_checkpoint(folder, Hints(model))
    assert not contents.tensors["own"].whole().any() and "rank 0's" in contents.notes[0]


def test_rounded_copies_never_stand_in_for_deepspeeds_masters(tmp_path):
    folder = Sample("deepspeed_zero2_bf16_w3").copy_to(tmp_path)
    for path in folder.rglob("*optim_states.pt"):
        path.unlink()
    assert "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt' is missing" in refusal(folder, tmp_path)


def test_deepspeeds_latest_is_followed_as_people_edit_it(tmp_path):
    folder = ZERO3.copy_to(tmp_path)
    shutil.copytree(ZERO2.folder / "global_step3", folder / "global_step10")
    (folder / "latest").write_bytes(b"\xef\xbb\xbfglobal_step3\r\n")
    found = report("inspect", folder)
    assert (found["format"], found["left_out"]) == ("DeepSpeed ZeRO-3", ["global_step10"])
    assert report("inspect", folder / "global_step10")["format"] == "DeepSpeed ZeRO-2"
    (folder / "latest").write_text("../elsewhere")
    assert "not beside it" in refusal(folder / "latest", tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mp_rank_01_model_states.pt", "tensor, pipeline or expert parallelism"),
        ("layer_01-model_00-model_states.pt", "tensor, pipeline or expert parallelism"),
        ("layer_0_expert_0_mp_rank_00_model_states.pt", "tensor, pipeline or expert parallelism"),
        ("zero_pp_rank_2_mp_rank_00_optim_states.pt", "left from another save"),
    ],
)
def test_files_of_other_deepspeed_runs_are_refused(tmp_path, name, message):
    folder = ZERO2.copy_to(tmp_path) / "global_step3"
    shutil.copy(folder / "zero_pp_rank_1_mp_rank_00_optim_states.pt", folder / name)
    assert message in refusal(folder, tmp_path)


@pytest.mark.parametrize("name", ["deepspeed_zero2_w2", "deepspeed_zero3_w2"])
def test_deepspeeds_universal_layout_is_refused_as_that(tmp_path, name):
    """Made by hand, after what ds_to_universal writes."""
    tag = tmp_path / "global_step3_universal"
    shutil.copytree(Sample(name).folder / "global_step3", tag, ignore=shutil.ignore_patterns("*optim_states.pt"))
    (tag / "zero" / "embed.weight").mkdir(parents=True)
    torch.save({"param": torch.ones(3)}, tag / "zero" / "embed.weight" / "fp32.pt")
    torch.save({"param_groups": []}, tag / "zero" / "optimizer_state.pt")
    (tmp_path / "latest_universal").write_text(tag.name)
    for path in (tmp_path, *tmp_path.rglob("*")):
        with pytest.raises(ShardingError, match="DeepSpeed's universal layout"):
            open_checkpoint(path, Hints())


def test_a_compressed_item_may_not_outgrow_its_shape(tmp_path):
    import zstandard

    folder = Sample("dcp_zstd_w2").copy_to(tmp_path)
    data = (folder / "__0_0.distcp").read_bytes()
    *_, start = (at for at in range(len(data)) if data.startswith(zstandard.FRAME_HEADER, at))
    bomb = zstandard.compress(bytes(1 << 22))
    (folder / "__0_0.distcp").write_bytes(data[:start] + bomb.ljust(len(data) - start, b"\0"))
    assert "unpacks to over" in cli("inspect", folder, "--check", status=2)


def test_a_folder_means_the_same_from_inside(tmp_path, monkeypatch):
    sample = Sample("trainer_fsdp2_sharded_w2")
    monkeypatch.chdir(sample.folder / "optimizer_0")
    for path in (os.curdir, os.pardir, ".metadata"):
        assert report("diff", path, sample.folder) == {"same": True, "differences": [], "notes": []}


def resume_all(backend):
    for sample in map(Sample, [*SAMPLES, "tensor_parallel_w2"]):
        is_exact = sample.about["has_optimizer"] and "bf16" not in sample.name
        expected = {name: tensor.float() for name, tensor in sample.weights.items()}
        if sample.name.startswith(("deepspeed", "tensor")):
            assert_same_tensors(ShardedModel(sample.build(), init=sample.folder).state_dict(), expected)
        model = ShardedModel(sample.build(), backend=backend, units=["Block"])
        parameters = dict(model.named_parameters())
        optimizer = torch.optim.AdamW([{"params": [parameters[name] for name in group]} for group in sample.groups])
        extra = model.load(sample.folder, optimizer=optimizer if sample.about["has_optimizer"] else None)
        assert_same_tensors(model.state_dict(), expected)
        if "trainer_fsdp" in sample.name and "lightning" not in sample.name:
            saved = torch.load(sample.folder / f"rng_state_{rank()}.pth", weights_only=False)
            assert (
                torch.equal(extra["rng_state"]["cpu"], saved["cpu"]) and extra["rng_state"]["python"] == saved["python"]
            )
        if is_exact:
            with torch.device(model.position.device) if model.position.is_cuda else torch.enable_grad():
                CODE["loss"](model, 3).backward()
                optimizer.step()
                loss = CODE["loss"](model, 4).item()
            assert loss == pytest.approx(sample.about["twin_losses_steps_0_to_4"][4], abs=1e-5), sample.name
    with pytest.raises(ShardingError, match="its own expert"):
        model.load(Sample("experts_fsdp2_w2").folder)


def test_a_live_model_resumes_from_each():
    run_on_ranks(2, resume_all, "auto")
