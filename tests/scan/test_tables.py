"""The scan imports no torch, so it has tables of its own. Here they meet the code that they describe."""

import importlib
import pkgutil
import re
from pathlib import Path

import pytest
import torch.distributed.fsdp

from anyshard import ShardConfig, ShardingError
from anyshard.dropin import fairscale as drop_in
from anyshard.dropin.fairscale import import_paths
from anyshard.scan import catalog, removed
from anyshard.translate import fairscale, fsdp1, fsdp2
from parity import TORCH


def exists(path):
    try:
        pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return False
    return True


def is_reached(release):
    return tuple(map(int, release.split("."))) <= TORCH


def test_removed_paths_are_gone_from_their_release_on():
    for release, paths in removed.PATHS.items():
        present = [path for path in paths if exists(f"torch.distributed.{path}")]
        if is_reached(release):
            assert not present
        elif is_reached({"2.0": "1.13", "2.1": "2.0", "2.2": "2.1", "2.4": "2.3", "2.6": "2.5"}[release]):
            assert present == paths
    assert not exists("fairscale.utils")


def test_removed_attributes_are_gone_from_their_release_on():
    code = "".join(
        path.read_text(encoding="utf-8") for path in Path(torch.distributed.fsdp.__file__).parent.glob("*.py")
    )
    for name, release in removed.ATTRIBUTES.items():
        is_defined = bool(re.search(rf"\w\.{name}(: .*)? = |    def {name}\(", code))
        if is_reached(release):
            assert not is_defined, name
        elif release == "2.0" or TORCH == (2, 0):
            assert is_defined, name


def test_every_public_name_of_torch_is_put_down_to_its_backend():
    for name, value in vars(torch.distributed.fsdp).items():
        if callable(value) and not name.startswith("_"):
            is_second = hasattr(getattr(torch.distributed.fsdp, "_fully_shard", None), name)
            assert catalog.symbol_at(f"torch.distributed.fsdp.{name}").backend == ("fsdp2" if is_second else "fsdp1")


def test_rewritten_names_are_those_of_the_drop_in():
    assert set(drop_in.__all__) - {"install", "uninstall"} == catalog.DROP_IN_NAMES
    assert importlib.import_module(catalog.DROP_IN) is drop_in
    for module, served in import_paths._SERVED.items():
        for name in served.keys() - {"DummyProcessGroup"}:
            assert catalog.symbol_at(f"{module}.{name}")[:2] == ("fairscale", name)


@pytest.mark.parametrize("translation", [fairscale, fsdp1, fsdp2])
def test_refused_arguments_are_those_of_the_translation(translation):
    backend = translation.__name__.rpartition(".")[2]
    honoured = {
        "param_init_fn",
        "output_dtype",
        "shard_placement_fn",
        *(name for name in translation._REFUSED if "ignored" in name),
    }
    assert translation._REFUSED.keys() - honoured <= catalog.REFUSED_ARGUMENTS[backend].keys()
    for name in translation._REFUSED:
        with pytest.raises(ShardingError, match=name):
            getattr(ShardConfig, f"from_{backend}")(**{name: True})


@pytest.mark.parametrize("client", catalog.CLIENTS)
def test_the_names_of_a_clients_drop_in_exist(client):
    assert set(catalog._EQUIVALENTS[client]) <= set(importlib.import_module(f"anyshard.dropin.{client}").__all__)
