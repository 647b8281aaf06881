"""The checkpoints in tests/data, their true contents, and the command line that reads them."""

import dataclasses
import json
import runpy
import shutil
import tempfile
import zlib
from pathlib import Path

import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from anyshard.cli import main
from anyshard.formats.contents import in_memory

DATA = Path(__file__).parents[1] / "data"
LEGACY = DATA / "legacy"
TRAINERS = DATA / "trainers"
CODE = runpy.run_path(str(LEGACY / "model.py"))


@dataclasses.dataclass(frozen=True)
class Sample:
    name: str

    @property
    def home(self):
        return LEGACY / self.name if (LEGACY / self.name).exists() else TRAINERS / self.name

    @property
    def folder(self):
        return self.home / "checkpoint"

    @property
    def about(self):
        return json.loads((self.home / "about.json").read_text())

    @property
    def expected(self):
        return load_file(self.home / "expected.safetensors")

    @property
    def weights(self):
        return {key.removeprefix("model/"): value for key, value in self.expected.items() if key.startswith("model/")}

    @property
    def groups(self):
        return [group["params"] for group in self.about["param_groups"]]

    @property
    def model_option(self):
        return "--model", f"{LEGACY / 'model.py'}:{self.about['factory']}"

    def groups_option(self, folder):
        (folder / "groups.json").write_text(json.dumps(self.groups))
        return "--groups", folder / "groups.json"

    def build(self):
        return CODE[self.about["factory"]]()

    def copy_to(self, folder):
        return shutil.copytree(self.folder, folder / "copy é")


def convert_to(kind, sample, target, status=0):
    """`--to hf` needs a config, and a model to check the names against."""
    if kind != "hf":
        return cli("convert", sample.folder, target, "--to", kind, status=status)
    with tempfile.TemporaryDirectory() as scratch:
        for path in sample.folder.iterdir():
            Path(scratch, path.name).symlink_to(path.resolve())
        Path(scratch, "config.json").write_text("{}")
        return cli("convert", scratch, target, "--to", kind, *sample.model_option, status=status)


def recoverable(folder):
    abouts = sorted(folder.glob("*/about.json"))
    return [path.parent.name for path in abouts if json.loads(path.read_text())["recoverable"]]


RECOVERABLE = recoverable(LEGACY)


def cli(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def report(*arguments, status=0):
    return json.loads(cli(*arguments, "--json", status=status))


def flat_tensors(contents):
    """Keyed as in expected.safetensors."""
    tensors = {f"model/{name}": tensor.whole() for name, tensor in contents.tensors.items()}
    tensors.update({f"model/{name}": value for name, value in contents.module_state.items()})
    for record in contents.optimizers.values():
        for name, state in in_memory(record.state).items():
            tensors.update({f"optim/{name}/{key}": value for key, value in state.items()})
    return tensors


def assert_same_tensors(found, expected):
    assert sorted(found) == sorted(expected), found.keys() ^ expected.keys()
    for key, tensor in expected.items():
        assert found[key].dtype == tensor.dtype and torch.equal(found[key], tensor.to(found[key].device)), key


def without_index(contents):
    """The manifest as earlier releases wrote it."""
    checksum = zlib.crc32(json.dumps(contents, separators=(",", ":")).encode())
    return json.dumps({"format": "anyshard", "version": 1, "crc32": checksum, "contents": contents})


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
