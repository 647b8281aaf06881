"""The backend in docs/backends.md, installed as that page says."""

import re
from pathlib import Path

import pytest
import torch

from anyshard import ShardedModel, ShardingError
from parity import Net, assert_same_weights, gathered_bytes, pair, sgd, tokens, train_both
from ranks import on_ranks

PAGE = (Path(__file__).parents[2] / "docs" / "backends.md").read_text(encoding="utf-8")
CODE, TOML = (PAGE.split(f"```{language}\n")[1].split("```")[0] for language in ("python", "toml"))


@pytest.fixture
def change():
    """A text in the page's code, and what replaces it."""
    return "", ""


@pytest.fixture(autouse=True)
def _installed(tmp_path_factory, monkeypatch, change):
    group, name, module, cls = re.fullmatch(r'\[project.entry-points."(.+)"\]\n(.+) = "(.+):(.+)"\n', TOML).groups()
    info = tmp_path_factory.mktemp("site") / "plain-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plain\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {module}:{cls}\n")
    assert change[0] in CODE
    (info.parent / f"{module}.py").write_text(CODE.replace(*change))
    monkeypatch.syspath_prepend(info.parent)


@pytest.mark.core
@on_ranks(3)
def test_it_trains_and_its_checkpoint_resumes_on_another_backend(tmp_path):
    model, plain = pair(backend="plain")
    optimizers = sgd(model), sgd(plain)
    train_both(model, plain, steps=range(3), optimizers=optimizers)
    assert type(model._runtime.handles[0].holder).__name__ == "PlainHolder" and gathered_bytes(model) == 0
    for step, backend in enumerate(("fsdp1", "plain"), 3):
        model.save(tmp_path, optimizer=optimizers[0])
        model = ShardedModel(Net(), backend=backend)
        optimizers = sgd(model), optimizers[1]
        model.load(tmp_path, optimizer=optimizers[0])
        assert_same_weights(model, plain)
        train_both(model, plain, steps=[step], optimizers=optimizers)


@on_ranks(2)
def test_bf16():
    model, plain = pair(backend="plain", param_dtype="bf16")
    train_both(model, plain, tolerance=2e-2)
    seen = []
    model.blocks[0].up.register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
    model(tokens())
    assert seen == [torch.bfloat16]


@on_ranks(4)
def test_hybrid():
    model, plain = pair(backend="plain", strategy="hybrid", shard_size=2)
    assert model.plan.shard_size == 2
    train_both(model, plain)


@on_ranks(2)
def test_what_it_does_not_take_is_refused():
    with pytest.raises(ShardingError, match="refuses 'offload': plain keeps its shards on the device"):
        ShardedModel(Net(), backend="plain", offload=True)
    with pytest.raises(ShardingError, match="backend_options has 'verbose', which plain does not take"):
        ShardedModel(Net(), backend="plain", backend_options={"verbose": True})


@pytest.mark.parametrize(
    ("change", "options", "ranks", "named"),
    [
        (("spec.compute_dtype", "spec.reduce_dtype"), {"param_dtype": "bf16"}, 2, "param_dtype"),
        ((".to(self.spec.reduce_dtype)", ""), {"param_dtype": "fp16"}, 2, "reduce_dtype"),
        (("topology.everyone", "topology.shard"), {"strategy": "hybrid", "shard_size": 2}, 4, "hybrid"),
        pytest.param(("    support =", "    unused ="), {"offload": True}, 2, "offload", marks=pytest.mark.gpu),
    ],
)
@on_ranks()
def test_an_option_that_a_plug_in_overlooks_is_refused(change, options, ranks, named):
    module = Net()
    with pytest.raises(ShardingError, match=f"backend='plain' does not honour .*{named}"):
        ShardedModel(module, backend="plain", **options)
    ShardedModel(module, backend="fsdp1", **options)


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        (("mine = self.shard.to(", "mine = self.shard.abs().to("), "gathered other values"),
        (("return self.whole", "return self.whole.clone()"), "gathered into new memory"),
        (("gradients.pop()", "gradients.pop().flip(0)"), "reduced to other values"),
        (("if not self.keeps_memory:", "if True:"), "freed or moved the gathered memory"),
    ],
)
@on_ranks(2)
def test_wrong_values_are_found_before_the_model_is_touched(change, finding):
    module = Net()
    with pytest.raises(ShardingError, match=f"in a trial it {finding}.*still work: .*fsdp1"):
        ShardedModel(module, backend="plain")
    ShardedModel(module, backend="fsdp1")
