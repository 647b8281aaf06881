"""Each output format, opened by the tool that owns it."""

import json
import resource
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from anyshard import ShardingError
from anyshard.checkpoint.detect import Hints, open_checkpoint
from anyshard.checkpoint.export.pretrained import write_pretrained
from checkpoints.samples import CODE, Sample, assert_same_tensors, cli, flat_tensors, report, snapshot
from parity import TORCH
from ranks import run_on_ranks

SAMPLE = Sample("fairscale_flat_w3")
OUTPUTS = {"anyshard": "out", "safetensors": "out.safetensors", "pt": "OUT.PT", "dcp": "out", "hf": "out"}


def state_by_key(optimizer):
    return {f"optim/{name}/{key}": value for name, state in optimizer["state"].items() for key, value in state.items()}


@pytest.mark.core
def test_torch_loads_a_pt_file(tmp_path):
    cli("convert", SAMPLE.folder, tmp_path / "out.pt")
    # torch 1.13 takes no float with weights_only, not even in its own files.
    options = {"weights_only": TORCH >= (2, 0), **({"mmap": True} if TORCH >= (2, 1) else {})}
    saved = torch.load(str(tmp_path / "out.pt"), **options)
    assert list(saved) == ["model", "optimizer", "extra"]
    assert_same_tensors(
        {f"model/{k}": v for k, v in saved["model"].items()} | state_by_key(saved["optimizer"]), SAMPLE.expected
    )
    assert saved["model"]["head.weight"] is saved["model"]["embed.weight"]
    assert all(tensor.data_ptr() % 64 == 0 for tensor in saved["model"].values())
    assert saved["optimizer"]["param_groups"][0]["betas"] == (0.9, 0.95)
    assert saved["extra"]["optimizer_history"][0]["num_updates"] == 3


@pytest.mark.core
def test_torch_loads_a_distributed_checkpoint(tmp_path):
    cli("convert", SAMPLE.folder, tmp_path / "out", "--to", "DCP")
    model = {name: torch.zeros_like(tensor) for name, tensor in SAMPLE.weights.items()}
    if TORCH < (2, 0):
        from torch.distributed._shard import checkpoint

        target = {f"model.{name}": tensor for name, tensor in model.items()}
    else:
        from torch.distributed import checkpoint

        state = {"gain": {"exp_avg": torch.zeros(1), "step": torch.zeros(())}}
        target = {"model": model, "optimizer": {"state": state}}
    checkpoint.load_state_dict(target, checkpoint.FileSystemReader(tmp_path / "out"), no_dist=True)
    assert_same_tensors(model, SAMPLE.weights)
    if TORCH >= (2, 0):
        for key, value in state_by_key(target["optimizer"]).items():
            assert torch.equal(value, SAMPLE.expected[key])


@pytest.mark.parametrize("kind", OUTPUTS)
def test_every_output_reads_back_the_same(tmp_path, kind):
    out = tmp_path / "new é" / OUTPUTS[kind]
    cli("convert", SAMPLE.folder, out, *(("--to", kind) if kind in ("dcp", "hf") else ()))
    assert report("diff", SAMPLE.folder, out)["differences"] == []
    contents = open_checkpoint(out, Hints())
    assert bool(contents.optimizers) == contents.has_extra == (kind not in ("safetensors", "hf"))
    assert len(contents.ties()) == (kind != "dcp")


@pytest.mark.parametrize("kind", OUTPUTS)
def test_odd_tensors_survive(tmp_path, kind):
    base = torch.arange(24.0).view(2, 3, 4)
    weights = {
        "turned": base.permute(2, 0, 1),
        "strided": base[:, 1:, ::2],
        "expanded": torch.arange(3).expand(2, 3),
        "scalar": torch.tensor(2.5, dtype=torch.float64),
        "empty": torch.zeros(0, 3),
        "flags": torch.tensor([True, False, True]),
        "half é[/red]": torch.tensor([1.5, -0.0], dtype=torch.bfloat16),
        "parameter": torch.nn.Parameter(torch.ones(2, dtype=torch.float16)),
    }
    torch.save(weights, tmp_path / "in.pt")
    cli("convert", tmp_path / "in.pt", tmp_path / OUTPUTS[kind], "--to", kind)
    found = flat_tensors(open_checkpoint(tmp_path / OUTPUTS[kind], Hints()))
    assert_same_tensors(found, {f"model/{name}": tensor for name, tensor in weights.items()})
    assert "half é[/red]" in cli("inspect", tmp_path / OUTPUTS[kind])


def test_dtype_casts_only_float_weights(tmp_path):
    cli("convert", SAMPLE.folder, tmp_path / "out", "--dtype", "BF16")
    contents = open_checkpoint(tmp_path / "out", Hints())
    expected = {key: value.bfloat16() if key.startswith("model/") else value for key, value in SAMPLE.expected.items()}
    assert_same_tensors(flat_tensors(contents), expected)
    assert contents.ties() == {"head.weight": "embed.weight"}
    torch.save({"count": torch.tensor([70000]), "scale": torch.tensor([70000.0])}, tmp_path / "in.pt")
    assert "'scale' has values too large" in cli(
        "convert", tmp_path / "in.pt", tmp_path / "o.pt", "--dtype", "fp16", status=2
    )


GPT = """
import torch, transformers

def build():
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_embd=8, n_head=2, n_layer=2, vocab_size=19, n_positions=5)
    return transformers.GPT2LMHeadModel(config)
"""


def test_transformers_folders_go_both_ways(tmp_path):
    from anyshard.cli.factory import find_function

    (tmp_path / "gpt.py").write_text(GPT)
    model = find_function(f"{tmp_path / 'gpt.py'}:build")()
    model.save_pretrained(tmp_path / "saved", max_shard_size=2000)
    torch.save(model.state_dict(), tmp_path / "plain.pt")
    cli("convert", tmp_path / "saved" / "config.json", tmp_path / "copied", "--to", "hf")
    cli("convert", tmp_path / "plain.pt", tmp_path / "built", "--to", "hf", "--model", f"{tmp_path / 'gpt.py'}:build")
    write_pretrained(open_checkpoint(tmp_path / "plain.pt", Hints()), tmp_path / "split", max_file_bytes=2000)
    model.config.save_pretrained(tmp_path / "split")
    for name in ("copied", "built", "split"):
        loaded, problems = type(model).from_pretrained(tmp_path / name, output_loading_info=True)
        assert_same_tensors(loaded.state_dict(), model.state_dict())
        assert not any(problems.values()) and loaded.lm_head.weight is loaded.transformer.wte.weight
    assert "has no config.json" in cli("convert", tmp_path / "plain.pt", tmp_path / "bare", "--to", "hf")


def test_split_weights_are_found_from_any_part_and_a_missing_one_is_named(tmp_path):
    write_pretrained(open_checkpoint(SAMPLE.folder, Hints()), tmp_path / "out", max_file_bytes=3000)
    parts = sorted((tmp_path / "out").glob("*.safetensors"))
    assert len(parts) > 2 and report("diff", parts[1], SAMPLE.folder)["same"]
    parts[0].unlink()
    with pytest.raises(ShardingError, match=f"{parts[0].name}' is missing"):
        open_checkpoint(parts[1], Hints())


def test_diff_says_what_differs_and_by_how_much(tmp_path):
    cli("convert", SAMPLE.folder, tmp_path / "a.pt")
    saved = torch.load(tmp_path / "a.pt")
    saved["model"]["norm.bias"][3] += 0.25
    saved["model"]["gain"] = saved["model"]["gain"].double()
    saved["model"]["position"] = saved["model"]["position"].t()
    saved["model"]["new"] = torch.ones(1)
    saved["optimizer"]["state"]["gain"]["step"] += 1
    saved["optimizer"]["param_groups"][0]["lr"] = 0.5
    torch.save(saved, tmp_path / "b.pt")
    found = {each["name"]: each for each in report("diff", SAMPLE.folder, tmp_path / "b.pt", status=1)["differences"]}
    assert {name: each["detail"] for name, each in found.items()} == {
        "gain": "dtypes float32 and float64",
        "norm.bias": "1 of 13 elements differ, by up to 0.25",
        "position": "shapes (7, 13) and (13, 7)",
        "new": "only in B",
        "state/gain/step": "1 of 1 elements differ, by up to 1",
        "param_groups/0/lr": "0.01 and 0.5",
    }
    assert "3 difference(s)" in cli(
        "diff", tmp_path / "a.pt", tmp_path / "b.pt", "--weights-only", "--atol", 0.3, status=1
    )


def test_the_source_and_other_files_are_never_harmed(tmp_path):
    source = SAMPLE.copy_to(tmp_path)
    (tmp_path / "link.pt").symlink_to(source / "checkpoint_last-shard1.pt")
    before = snapshot(source)
    for target in (source, source / "checkpoint_last-shard2.pt", tmp_path / "link.pt"):
        assert "is the source" in cli("convert", source, target, status=2)
    for kind in ("anyshard", "hf", "dcp"):
        assert "already has other files" in cli("convert", source, tmp_path, "--to", kind, status=2)
    assert snapshot(source) == before


def convert_with_room_for(size, *arguments):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    return cli("convert", *arguments, status=2)


@pytest.mark.parametrize("kind", OUTPUTS)
def test_a_full_disk_leaves_no_half_output(tmp_path, kind):
    out, other = tmp_path / OUTPUTS[kind], Sample("fsdp1_full_torch21_w2")
    replaces = kind not in ("hf", "dcp")
    if replaces:
        cli("convert", other.folder, out)
    before = sorted(tmp_path.rglob("*"))
    (message,) = run_on_ranks(1, convert_with_room_for, 5000, SAMPLE.folder, out, "--to", kind)
    assert "cannot be written: File too large" in message
    assert sorted(tmp_path.rglob("*")) == before
    assert not replaces or report("diff", other.folder, out)["same"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["out.bin"], "No output format ends in .bin"),
        (["out", "--dtype", "int4"], "--dtype 'int4' is none of"),
        (["out", "--select", "block"], "Did you mean 'blocks'"),
        (["out", "--model", "model.py"], "file.py:function"),
        (["out", "--model", "nowhere.py:build"], "does not exist"),
        (["out", "--model", SAMPLE.model_option[1] + "s"], "Did you mean 'build'"),
        (["out", "--model", "json:dumps"], "raised TypeError"),
        (["out", "--groups", "nothing.json"], "cannot be read as JSON"),
    ],
)
def test_bad_input_gets_status_2_and_its_cause(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert message in cli("convert", SAMPLE.folder, *arguments, status=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_groups_as_windows_saves_them(tmp_path, encoding):
    sample = Sample("fairscale_noflat_w2")
    (tmp_path / "g.json").write_bytes(json.dumps(sample.groups, indent=1).replace("\n", "\r\n").encode(encoding))
    cli("convert", sample.folder, tmp_path / "out", "--groups", tmp_path / "g.json")
    assert_same_tensors(flat_tensors(open_checkpoint(tmp_path / "out", Hints())), sample.expected)


def test_converting_needs_neither_fairscale_nor_a_process_group(tmp_path):
    script = """
import sys
from anyshard.cli import main
main(["--help"], standalone_mode=False)
assert "torch" not in sys.modules
main(["convert", *sys.argv[1:]], standalone_mode=False)
assert "fairscale" not in sys.modules and not sys.modules["torch"].distributed.is_initialized()
"""
    subprocess.run([sys.executable, "-c", script, SAMPLE.folder, tmp_path / "w.safetensors"], check=True, timeout=300)
    CODE["build"]().load_state_dict(load_file(tmp_path / "w.safetensors"))
