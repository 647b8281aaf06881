"""Each output format, opened by the tool that owns it."""

import itertools
import json
import random
import resource
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from anyshard import ShardingError
from anyshard.cli import output
from anyshard.formats.detect import Hints, open_checkpoint
from anyshard.formats.export.folder import OutputFolder
from anyshard.formats.export.pretrained import write_pretrained
from formats.samples import (
    CODE,
    RECOVERABLE,
    Sample,
    assert_same_tensors,
    cli,
    convert_to,
    flat_tensors,
    report,
    snapshot,
)
from parity import TORCH
from ranks import run_on_ranks
from test_docs import blocks_of

SAMPLE = Sample("fairscale_flat_w3")
OUTPUTS = {"anyshard": "out", "safetensors": "out.safetensors", "pt": "OUT.PT", "dcp": "out", "hf": "out"}
# A folder for transformers takes only a model's tensors. Its files are written as any safetensors file is.
OF_ANY_TENSORS = [kind for kind in OUTPUTS if kind != "hf"]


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
    if kind in ("dcp", "hf"):
        convert_to(kind, SAMPLE, out)
    else:
        cli("convert", SAMPLE.folder, out)
    assert report("diff", SAMPLE.folder, out)["differences"] == []
    contents = open_checkpoint(out, Hints())
    assert bool(contents.optimizers) == contents.has_extra == (kind not in ("safetensors", "hf"))
    assert len(contents.ties()) == (kind != "dcp")


@pytest.mark.parametrize("kind", OF_ANY_TENSORS)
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
    write_pretrained(
        open_checkpoint(tmp_path / "plain.pt", Hints()), OutputFolder(tmp_path / "split"), "model", max_file_bytes=2000
    )
    model.config.save_pretrained(tmp_path / "split")
    for name in ("copied", "built", "split"):
        loaded, problems = type(model).from_pretrained(tmp_path / name, output_loading_info=True)
        assert_same_tensors(loaded.state_dict(), model.state_dict())
        assert not any(problems.values()) and loaded.lm_head.weight is loaded.transformer.wte.weight


def test_split_weights_are_found_from_any_part_and_a_missing_one_is_named(tmp_path):
    write_pretrained(
        open_checkpoint(SAMPLE.folder, Hints()), OutputFolder(tmp_path / "out"), "model", max_file_bytes=3000
    )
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
    return convert_to(*arguments, status=2)


@pytest.mark.parametrize("kind", OUTPUTS)
def test_a_full_disk_leaves_no_half_output(tmp_path, kind):
    out, other = tmp_path / OUTPUTS[kind], Sample("fsdp1_full_torch21_w2")
    replaces = kind not in ("hf", "dcp")
    if replaces:
        cli("convert", other.folder, out)
    before = sorted(tmp_path.rglob("*"))
    (message,) = run_on_ranks(1, convert_with_room_for, 5000, kind, SAMPLE, out)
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


def test_moving_weights_needs_neither_torch_nor_fsspec(tmp_path):
    script = """
import sys
from anyshard.cli import main
main(["--help"], standalone_mode=False)
for out in ("w.safetensors", "w.pt", "ours"):
    main(["convert", sys.argv[1], f"{sys.argv[2]}/{out}", "--weights-only"], standalone_mode=False)
assert not {"torch", "fairscale", "fsspec"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, SAMPLE.folder, tmp_path], check=True, timeout=300)
    CODE["build"]().load_state_dict(load_file(tmp_path / "w.safetensors"))


@pytest.mark.parametrize("name", [name for name in RECOVERABLE if Sample(name).about["has_optimizer"]])
def test_a_plain_optimizer_gives_each_parameter_its_own_state(tmp_path, name):
    sample, model = Sample(name), Sample(name).build()
    parameters = dict(model.named_parameters())
    groups = [[name for name in parameters if name in group] for group in sample.groups]
    options = ("--groups", "model-order", *sample.model_option) if report("inspect", sample.folder)["needs"] else ()
    cli("convert", sample.folder, tmp_path / "out.pt", *options)
    optimizer = torch.optim.AdamW([{"params": [parameters[name] for name in group]} for group in groups])
    optimizer.load_state_dict(torch.load(tmp_path / "out.pt")["optimizer"])
    state = {name: optimizer.state[each] for name, each in parameters.items() if each in optimizer.state}
    assert_same_tensors(state_by_key({"state": state}), {k: v for k, v in sample.expected.items() if "optim/" in k})


def test_the_order_of_a_pt_files_groups_is_the_users_to_give(tmp_path):
    groups = [group[::-1] for group in SAMPLE.groups]
    (tmp_path / "groups.json").write_text(json.dumps(groups))
    cli("convert", SAMPLE.folder, tmp_path / "out", "--groups", tmp_path / "groups.json")
    assert "in another order than the model" in cli("convert", tmp_path / "out", tmp_path / "out.pt")
    assert [group["params"] for group in torch.load(tmp_path / "out.pt")["optimizer"]["param_groups"]] == groups


@pytest.mark.core
def test_the_versions_of_modules_survive(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Sequential(torch.nn.BatchNorm1d(2)))
    torch.save({"state_dict": torch.nn.ModuleDict({"module": model}).state_dict()}, tmp_path / "in.pt")
    names = ("in.pt", "ours", "a.safetensors", "out.pt")
    for source, target in zip(names, names[1:]):
        cli("convert", tmp_path / source, tmp_path / target)
    assert torch.load(tmp_path / "out.pt")["model"]._metadata == model.state_dict()._metadata
    cli("convert", tmp_path / "in.pt", tmp_path / "child.pt", "--select", "1")
    assert torch.load(tmp_path / "child.pt")["model"]._metadata == model[1].state_dict()._metadata


def test_safetensors_metadata_survives_or_is_named(tmp_path):
    save_file({"w": torch.ones(2)}, tmp_path / "in.safetensors", {"format": "pt", "licence": "é"})
    cli("convert", tmp_path / "in.safetensors", tmp_path / "ours")
    cli("convert", tmp_path / "ours", tmp_path / "out.safetensors")
    with safe_open(tmp_path / "out.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt", "licence": "é", "anyshard.writer": "anyshard"}
    assert "'licence' is left out" in cli("convert", tmp_path / "ours", tmp_path / "out.pt")


SMALL_FLOATS = [name for name in dir(torch) if name.startswith(("float8_", "float4_"))]


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch lacks the newer small floats")
@pytest.mark.parametrize("kind", OF_ANY_TENSORS)
def test_small_floats_survive(tmp_path, kind):
    bits = torch.arange(24, dtype=torch.uint8).view(4, 6)
    save_file({name: bits.clone().view(getattr(torch, name)) for name in SMALL_FLOATS}, tmp_path / "in.safetensors")
    cli("convert", tmp_path / "in.safetensors", tmp_path / OUTPUTS[kind], "--to", kind)
    cli("convert", tmp_path / OUTPUTS[kind], tmp_path / "back.safetensors")
    loads = [load_file(tmp_path / "back.safetensors")]
    loads += [torch.load(tmp_path / OUTPUTS[kind], weights_only=True)["model"]] if kind == "pt" else []
    for name, loaded in itertools.product(SMALL_FLOATS, loads):
        assert loaded[name].dtype == getattr(torch, name) and torch.equal(loaded[name].view(torch.uint8), bits)


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch lacks the newer small floats")
def test_small_floats_are_compared_and_cast(tmp_path):
    for start in (0, 1):
        bits = torch.arange(start, start + 6, dtype=torch.uint8).view(2, 3)
        torch.save(
            {name: bits.clone().view(getattr(torch, name)).t() for name in SMALL_FLOATS}, tmp_path / f"{start}.pt"
        )
    assert len(report("diff", tmp_path / "0.pt", tmp_path / "1.pt", status=1)["differences"]) == len(SMALL_FLOATS)
    assert "stay float4" in cli("convert", tmp_path / "1.pt", tmp_path / "cast.safetensors", "--dtype", "fp32")
    for name, cast in load_file(tmp_path / "cast.safetensors").items():
        assert "float4" in name or torch.equal(cast, bits.view(getattr(torch, name)).t().float())


def test_a_cast_refuses_quantised_weights_and_no_others(tmp_path):
    codes, scales = torch.arange(8).view(2, 4), torch.full((2,), 1.001)
    quantised = [
        {"a.weight": codes.to(torch.int8), "a.SCB": scales},
        {"a.qweight": codes.int(), "a.scales": scales.half()},
        {"a.weight": codes.to(torch.uint8), "a.quantiser.step": scales},
        {"a.weight": codes.float(), "a.weight.absmax": scales},
        *({"a.weight": codes.to(getattr(torch, name)), "a.scale": scales} for name in SMALL_FLOATS[-1:]),
    ]
    plain = {"a.mask": (codes > 2).to(torch.uint8), "a.index": codes, "a.counts": codes[0].int(), "a.weight": scales}
    for number, tensors in enumerate([plain, *quantised]):
        save_file(tensors, source := tmp_path / f"{number}.safetensors")
        said = cli("convert", source, tmp_path / f"{number}.pt", "--dtype", "bf16", status=2 if number else 0)
        assert ("quantised weights" in said) == bool(number)


def test_a_long_conversion_shows_progress_in_a_log(tmp_path, monkeypatch):
    assert "Converting" not in cli("convert", SAMPLE.folder, tmp_path / "a.pt")
    monkeypatch.setattr(output, "LOG_SECONDS", 0)
    assert "Converting: 100%" in cli("convert", SAMPLE.folder, tmp_path / "a.pt")


@pytest.mark.parametrize("kind", OF_ANY_TENSORS)
def test_large_tensors_stream_in_order_and_damage_outside_them_is_found(tmp_path, kind):
    flat = torch.arange(9_000_001, dtype=torch.int32)
    weights = {"a": flat[1000:7_500_003], "b": flat[7_600_000:], "c": flat[1000:2000]}
    torch.save(weights, tmp_path / "in.pt")
    cli("convert", tmp_path / "in.pt", tmp_path / OUTPUTS[kind], "--to", kind)
    found, dice = open_checkpoint(tmp_path / OUTPUTS[kind], Hints()).tensors, random.Random(0)
    assert_same_tensors({name: tensor.whole() for name, tensor in found.items()}, weights)
    edges = [0, 1, 2**18 - 1, 2**18, 2**18 + 1, 2**19, 2**20 + 5, len(weights["a"]) - 1, len(weights["a"])]
    for start, stop in (sorted(dice.choices(edges, k=2)) for _ in range(20)):
        assert torch.equal(found["a"].read(start, stop), weights["a"][start:stop])
    with (tmp_path / "in.pt").open("r+b") as file:
        file.seek(4 * 7_550_000)
        file.write(b"oops")
    assert "checksum" in cli("convert", tmp_path / "in.pt", tmp_path / "bad", "--to", kind, status=2)
    assert not (tmp_path / "bad").exists()


def test_the_commands_of_the_page_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(Sample("fsdp2_dcp_torch213_w2").folder, "old_run")
    for line in blocks_of("convert", "sh")[0].splitlines():
        cli(*shlex.split(line, comments=True)[1:])
    assert (tmp_path / "weights.safetensors").is_file()
