"""Programs written against a release keep working. Run this file as a script to record what a new release adds."""

import dataclasses
import enum
import importlib
import inspect
import json
from pathlib import Path

import click
import pytest

from anyshard import cli

RECORD = Path(__file__).with_name("data") / "released_api.json"
#: All that these export. What needs mmcv, mmengine or fvcore to be imported is exercised in tests/clients.
MODULES = ("anyshard", "anyshard.dropin.fairscale", "anyshard.dropin.corenet", "anyshard.dropin.transformers")
NAMES = {
    "anyshard.backends.protocol": ("Backend", "Holder", "HolderSpec", "Support", "Level", "NATIVE", "EMULATED"),
    "anyshard.dropin.mmcv": ("install", "uninstall"),
    "anyshard.dropin.mmengine": ("install", "uninstall"),
    "anyshard.dropin.dinov2": (
        *("get_fsdp_wrapper", "is_fsdp", "is_sharded_fsdp", "free_if_fsdp", "get_fsdp_modules", "reshard_fsdp_model"),
        *("rankstr", "ShardedGradScaler"),
    ),
}
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def spell(default):
    is_plain = isinstance(default, (bool, int, float, str, tuple, type(None))) or type(default).__name__ == "dtype"
    return repr(default) if is_plain else getattr(default, "__name__", type(default).__name__)


def describe_function(path, function):
    yield path
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        place = position if each.kind.name in _POSITIONAL else each.kind.name.lower()
        default = " required" if each.default is each.empty else f" = {spell(each.default)}"
        yield f"{path}({place}: {each.name}{default})" if "VAR" not in each.kind.name else f"{path}({place})"


def describe_class(path, cls):
    yield path
    if issubclass(cls, enum.Enum):
        yield from (f"{path}.{member.name}" for member in cls)
        return
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        yield f"{path}.{field.name} = {spell(field.default)}"
    ours = [base for base in cls.__mro__ if base.__module__.startswith("anyshard")]
    for name in {name for base in ours for name in vars(base) if name == "__init__" or not name.startswith("_")}:
        yield from describe(f"{path}.{name}", getattr(cls, name))


def describe(path, value):
    if inspect.isclass(value):
        return describe_class(path, value)
    return describe_function(path, value) if inspect.isroutine(value) else [path]


def describe_commands():
    context = click.Context(cli.main)
    for name in cli.main.list_commands(context):
        for each in cli.main.get_command(context, name).params:
            choices = getattr(each.type, "choices", ())
            for flag in (*each.opts, *each.secondary_opts):
                yield f"$ {name} {flag}"
                yield from (f"$ {name} {flag} {choice}" for choice in choices)
                if isinstance(each.default, (int, float, str)) and each.default:
                    yield f"$ {name} {flag} = {each.default!r}"


def todays():
    exported = {name: importlib.import_module(name).__all__ for name in MODULES} | NAMES
    lines = set(describe_commands())
    for module, names in exported.items():
        for name in names:
            lines.update(describe(f"{module}.{name}", getattr(importlib.import_module(module), name)))
    return lines


@pytest.fixture(scope="module")
def released():
    return set(json.loads(RECORD.read_text(encoding="utf-8")))


def test_no_released_name_argument_default_or_flag_is_gone(released):
    assert "anyshard.ShardConfig.timeout = 540.0" in released
    assert sorted(released - todays()) == []


def test_no_released_function_needs_a_new_argument(released):
    needed = [line for line in todays() - released if line.endswith(" required)")]
    assert [line for line in needed if line.partition("(")[0] in released] == []


if __name__ == "__main__":
    RECORD.write_text(json.dumps(sorted(todays()), indent=0) + "\n", encoding="utf-8")
