"""The package as users get it: from a wheel, from a git URL, and under a launcher."""

import os
import re
import shutil
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from test_docs import blocks_of

PROJECT = Path(__file__).parents[1]
TRAIN = """
import sys, torch, anyshard
assert anyshard.__file__.startswith(sys.argv[1]), anyshard.__file__
device = anyshard.init("cpu")
model = anyshard.ShardedModel(torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 1)))
optimizer = model.optimizer(torch.optim.SGD, lr=0.05)
losses = []
for _ in range(5):
    loss = (model(torch.ones(3)) - 5).square().sum()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
model.save("last", optimizer=optimizer)
assert losses[-1] < losses[0] / 2, losses
print(f"trained on {model.plan.world_size}")
"""


def python(*arguments, cwd, **variables):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={port}"]


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(PROJECT / "adapters", folder / "adapters", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(PROJECT / name, folder)
    return folder


def install(source, tmp_path):
    options = ["--quiet", "--no-deps", "--no-compile", "--no-build-isolation", "--target", tmp_path / "site"]
    python("-m", "pip", "install", *options, source, cwd=tmp_path)
    (tmp_path / "train.py").write_text(TRAIN)
    return str(tmp_path / "site")


def test_the_wheel_trains_with_no_launcher(checkout, tmp_path):
    python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=checkout)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0].split("-")[0] for name in names} == {"anyshard"}
    assert "anyshard/py.typed" in names
    assert any(name.endswith("LICENSE") for name in names)
    site = install(wheel, tmp_path)
    assert "trained on 1" in python("train.py", site, cwd=tmp_path, PYTHONPATH=site)


def test_a_git_url_trains_under_torchrun(checkout, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init", "--quiet"], ["add", "."], [*identity, "commit", "--quiet", "--message", "Release"]):
        subprocess.run(["git", *command], cwd=checkout, check=True)
    site = install(f"git+{checkout.as_uri()}", tmp_path)
    assert python(*torchrun(), "train.py", site, cwd=tmp_path, PYTHONPATH=site).count("trained on 2") == 2


def test_importing_loads_and_patches_nothing(tmp_path):
    script = """
import sys, warnings
import anyshard
assert "torch" not in sys.modules
import torch, torch.distributed as dist, torch.utils.checkpoint
watched = (torch, torch.Tensor, torch.nn.Module, torch.nn.Parameter, torch.cuda, dist, torch.nn.utils)
before = [dict(vars(owner)) for owner in watched]
anyshard.ShardedModel, anyshard.verify
assert all(vars(owner)[name] is value for owner, old in zip(watched, before) for name, value in old.items())
assert not {"fairscale", "transformers", "mmcv", "mmengine", "matplotlib"} & set(sys.modules)
print(anyshard.__all__)
"""
    assert "ShardedModel" in python("-c", script, cwd=tmp_path)


def test_nothing_draws_from_the_scripts_generators(tmp_path):
    (tmp_path / "train.py").write_text("""
import pickle, random, sys, numpy, torch
module = torch.nn.Linear(2, 2)
def states():
    return random.getstate(), pickle.dumps(numpy.random.get_state()), torch.get_rng_state().tolist()
before = states()
import anyshard
anyshard.init(device="cpu")
model = anyshard.ShardedModel(module, backend=sys.argv[1])
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(2):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
model.save(sys.argv[1], optimizer)
model.load(sys.argv[1], optimizer)
assert "rich.style" not in sys.modules, "the script's own import of rich would no longer draw"
print(model.plan)
assert states() == before
""")
    assert "2 rank(s)" in python(*torchrun(), "-m", "anyshard", "run", "train.py", "auto", cwd=tmp_path)
    assert "fairscale" in python("train.py", "fairscale", cwd=tmp_path)


def test_each_declared_dependency_is_used_and_each_import_is_declared():
    def packages(line):
        return set(re.findall(r'"([\w-]+)[<>=,.\d]*"', line))

    project = (PROJECT / "pyproject.toml").read_text(encoding="utf-8")
    required = packages(re.search(r"^dependencies = \[.*?\]$", project, re.MULTILINE | re.DOTALL)[0])
    extras = project.split("[project.optional-dependencies]\n")[1].split("\ntest = ")[0]  # the rest are for developers
    source = "\n".join(path.read_text(encoding="utf-8") for path in (PROJECT / "adapters").rglob("*.py"))
    imported = set(re.findall(r"^ *(?:import|from(?= [\w.]+ import )) (\w+)", source, re.MULTILINE))
    loaded_on_use = set(re.findall(r'(?:import_module|find_spec)\("(\w+)', source))
    assert "torch" in required and required <= imported
    # mmcv's runner imports torchvision without requiring it. peft's adapters come in through `prepare`.
    # fsspec imports s3fs. The strategies import lightning by a name that they are given.
    assert packages(extras) - imported - loaded_on_use == {"torchvision", "peft", "s3fs", "lightning"}
    if sys.version_info >= (3, 10):
        assert imported - sys.stdlib_module_names - {"anyshard"} <= required | packages(extras)


def test_the_readmes_example_runs_with_no_launcher(tmp_path):
    python("-c", blocks_of("README")[0], cwd=tmp_path)
    assert (tmp_path / "runs" / "last" / "anyshard.json").is_file()
