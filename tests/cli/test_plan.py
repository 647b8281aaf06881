"""`anyshard plan`, against what real ranks hold."""

import cProfile
import functools
import json
import pstats

import pytest
import torch
from torch import nn

from anyshard import ShardedModel
from anyshard.tensors.tensor import storage_behind
from anyshard.versions.subclasses import read_grad
from cli.commands import anyshard_command
from parity import TORCH, count_calls, gathered_bytes
from ranks import device, run_on_ranks

WIDTH = 48


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)


class Stack(nn.Module):
    def __init__(self, depth=4):
        super().__init__()
        self.layers = nn.Sequential(*(Layer() for _ in range(depth)))
        self.layers[2].requires_grad_(False)
        self.head = nn.Linear(WIDTH, 31)
        self.register_buffer("shift", torch.zeros(31))

    def forward(self, x):
        return self.head(self.layers(x)) + self.shift


deep, deeper = functools.partial(Stack, 50), functools.partial(Stack, 200)


def odd():
    model = Stack()
    model.add_module("[red]twin", nn.Linear(WIDTH, 31))
    model.get_submodule("[red]twin").weight = model.head.weight
    model.temperature = nn.Parameter(torch.ones(()))
    print("chatter")
    return model


def huge():
    return nn.ParameterList([nn.Parameter(torch.randn(1 << 20, 1 << 20))])


def reading():
    layer = Layer()
    layer.norm = layer.weight.norm().item()
    return layer


def huge_and_reading():
    return nn.Sequential(*(nn.ParameterList([nn.Parameter(torch.empty(1 << 27))]) for _ in range(9)), reading())


def with_momentum(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def plan(factory, *arguments):
    return anyshard_command("plan", f"{__name__}:{factory}", *arguments)


def storage_bytes(tensors):
    """What is really allocated, with the padding between the pieces."""
    tensors = [storage_behind(tensor).part if storage_behind(tensor) else tensor for tensor in tensors]
    storages = [(getattr(tensor, "untyped_storage", None) or tensor.storage)() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def measure(options):
    module, gathered, wholes, unreduced = Stack(), [], {}, []

    def sample(*_):
        gathered.append(gathered_bytes(model))
        gradients = [read_grad(whole) for whole in wholes.values()]  # `.grad` would lead to the reduced one
        unreduced.append(sum(each.numel() * each.element_size() for each in gradients if each is not None))

    def watch(layer, forward, x):
        wholes.update({(layer, name): weight for name, weight in layer.named_parameters()})
        if x.requires_grad:
            x.register_hook(sample)
        y = forward(x)
        y.register_hook(sample)
        sample()
        return y

    for layer in (*module.layers, module.head):
        layer.forward = functools.partial(watch, layer, layer.forward)
    elements = {f"unit 'layers.{index}'": WIDTH * (WIDTH + 1) for index in range(4)} | {
        "the root unit": 31 * (WIDTH + 1)
    }
    model = ShardedModel(module, **options)
    optimizer = model.optimizer(torch.optim.AdamW)
    for _ in range(2):  # in the first step the ranks are still learning each other's order
        optimizer.zero_grad(set_to_none=True)
        gathers, reductions = count_calls(model, "gather"), count_calls(model, "reduce")
        model(torch.ones(2, WIDTH, device=device())).sum().backward()
        optimizer.step()
    return {
        "weights": storage_bytes(model.parameters()),
        "gradients": storage_bytes(piece.grad for piece in model.parameters() if piece.grad is not None),
        "optimizer": storage_bytes(value for state in optimizer.state.values() for value in state.values()),
        "buffers": storage_bytes(model.buffers()),
        "gathered_peak": max(gathered),
        "unreduced_gradients": max(unreduced),
    }, (sum(map(elements.get, gathers)), sum(map(elements.get, reductions)))


def test_byte_counts_are_within_five_percent_of_real_runs(backend, tmp_path):
    variants = [{}, {"strategy": "grad_op", "param_dtype": "bf16"}, {"reshard_root": True}]
    variants = [{"backend": backend, **each} for each in variants[: 1 if backend == "ddp" else None]]
    by_rank = run_on_ranks(3, lambda: list(map(measure, variants)))
    for options, results in zip(variants, zip(*by_rank)):
        (tmp_path / "options.json").write_text(json.dumps(options))
        report = plan("Stack", "--world-size", 3, "--config", tmp_path / "options.json", "--json").report
        held = {name: max(sizes[name] for sizes, _ in results) for name in results[0][0]}
        assert {name: report["bytes_per_rank"][name] for name in held} == pytest.approx(held, rel=0.05), options
        # A rank has a third of each tensor itself, and an all-reduce goes round twice.
        (gathered, reduced), size = results[0][1], 2 if "param_dtype" in options else 4
        sent = 2 * reduced * 4 if backend == "ddp" else gathered * size + reduced * 4
        assert report["bytes_sent_per_step"]["total"] == pytest.approx(sent * 2 / 3, rel=0.05), options


def test_it_shows_ties_frozen_and_replicated_parts_and_what_backends_refuse():
    arguments = ("--world-size", 4, "--strategy", "hybrid", "--shard-size", 2, "--units", "Layer")
    report, text = plan("odd", *arguments, "--json").report, plan("odd", *arguments).out
    assert report["parameters"] == sum(parameter.numel() for parameter in odd().parameters())
    assert report["frozen"] == ["layers.2.weight", "layers.2.bias"]
    assert report["replicated"] == {"temperature": "scalar"}
    assert {name for name, support in report["backends"].items() if support["runs"]} >= {"fsdp1", "fairscale"}
    assert not report["backends"]["ddp"]["runs"]
    sent = report["bytes_sent_per_step"]
    assert sent["all_reduce"] == pytest.approx(sent["reduce_scatter"], rel=0.01)
    for words in (
        *("Tied: head.weight = [red]twin.weight", "layers.* (3, each)", "frozen, sharded", "Activations are not"),
        *("ddp: hybrid is refused", "fsdp1: hybrid is emulated"),
    ):
        assert words in text
    assert not torch.distributed.is_initialized()


def test_memory_finds_the_fewest_ranks():
    found = plan("deep", "--units", "Layer", "--memory", "300 KiB", "--json")
    fewest = found.report["memory"]["fewest_ranks"]
    assert found.status == 0 and found.report["world_size"] == fewest > 2
    fewer = plan("deep", "--units", "Layer", "--memory", "300kib", "--world-size", fewest - 1, "--json")
    assert fewer.status == 1
    assert found.report["bytes_per_rank"]["total"] <= 300 * 1024 < fewer.report["bytes_per_rank"]["total"]
    none = plan("Stack", "--memory", "1KB")
    assert none.status == 1 and "No number of ranks fits" in none.out


@pytest.mark.parametrize(("optimizer", "copies"), [("sgd", 0), (f"{__name__}:with_momentum", 1), ("Adam", 2)])
def test_optimizer_state_is_that_of_the_named_one(optimizer, copies):
    held = plan("Stack", "--world-size", 2, "--optimizer", optimizer, "--json").report["bytes_per_rank"]
    assert held["optimizer"] == copies * held["gradients"]


@pytest.mark.skipif(TORCH < (2, 5), reason="torch has Adafactor from 2.5 on")
def test_an_optimizer_that_needs_whole_tensors_is_refused_for_pieces():
    result = plan("odd", "--world-size", 2, "--optimizer", "Adafactor", "--parameters", "local")
    assert result.status == 2
    assert "Adafactor needs whole tensors" in result.err
    assert plan("odd", "--world-size", 2, "--optimizer", "Adafactor").status == 0


def test_offloaded_bytes_are_not_in_the_total(tmp_path):
    (tmp_path / "offload.json").write_text('{"offload": true}')
    held = plan("Stack", "--world-size", 2, "--config", tmp_path / "offload.json", "--json").report["bytes_per_rank"]
    assert held["offloaded"] == held["weights"] + held["gradients"] + held["optimizer"]
    assert held["total"] == held["buffers"] + held["gathered_peak"] + held["unreduced_gradients"]


def test_weights_are_never_made_unless_they_are_small():
    assert plan("huge", "--world-size", 2, "--json").report["parameters"] == 1 << 40
    assert plan("reading", "--world-size", 2, "--json").report["parameters"] == WIDTH * (WIDTH + 1)
    refused = plan("huge_and_reading", "--world-size", 2)
    assert refused.status == 2 and "cannot be built without them" in refused.err


def test_planning_is_linear_in_the_number_of_tensors():
    def calls(factory):
        with cProfile.Profile() as profile:
            assert plan(factory, "--world-size", 512).status == 0
        return pstats.Stats(profile).total_calls

    calls("Stack")  # imports
    assert calls("deeper") < 4 * calls("deep")


def test_a_llama_of_70_billion_parameters_needs_only_its_config(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 32000}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **sizes, **heads}))
    report = anyshard_command("plan", tmp_path, "--world-size", 512, "--json").report
    assert (report["parameters"], len(report["units"])) == (68_976_648_192, 81)
    assert report["bytes_per_rank"]["weights"] == pytest.approx(4 * report["parameters"] / 512, rel=1e-3)


def test_remote_code_is_never_run(tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "custom.Own"}}))
    done = anyshard_command("plan", tmp_path, "--world-size", 2)
    assert done.status == 2 and "remote code is never run" in done.err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("Stack",), "--world-size, --memory"),
        (("Stak", "--world-size", 2), "Did you mean 'Stack'"),
        (("measure", "--world-size", 2), "with no arguments raised TypeError"),
        (("Stack", "--world-size", 0), "--world-size"),
        (("Stack", "--memory", 80), "is no size"),
        (("Stack", "--world-size", 2, "--units", "Layr"), "Did you mean 'Layer'"),
        (("Stack", "--world-size", 2, "--optimizer", "adamq"), "Did you mean"),
        (("Stack", "--world-size", 2, "--strategy", "hybrid"), "Pass --shard-size"),
        (("Stack", "--world-size", 3, "--strategy", "hybrid", "--shard-size", 2), "does not divide"),
    ],
)
def test_bad_input_is_explained(arguments, words):
    done = plan(*arguments)
    assert (done.status, done.out) == (2, "") and words in done.err


def test_a_missing_folder_is_not_taken_for_a_hub_name(tmp_path):
    done = anyshard_command("plan", tmp_path / "absent", "--world-size", 2)
    assert done.status == 2 and "does not exist" in done.err
