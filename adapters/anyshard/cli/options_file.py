"""The file that `--config` names."""

from __future__ import annotations

import importlib
import json
import re
from pathlib import Path
from typing import Any

from anyshard.errors import ShardingError

MAX_BYTES = 1 << 20
#: With each YAML alias written out.
MAX_VALUES = 10_000
MAX_LENGTH = 4096
MAX_DEPTH = 20
# PyYAML follows YAML 1.1, for which 1e8 is text.
_WITH_EXPONENT = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]+$")


def read_options_file(path: Path, hint: str = "") -> dict[str, Any]:
    suffix = path.suffix.lower()
    if suffix not in (".json", ".yaml", ".yml"):
        raise ShardingError(f"--config takes anyshard's options as a .json or .yaml file, and got {str(path)!r}.{hint}")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        _limit(len(data), MAX_BYTES, "bytes")
        options = json.loads(data) if suffix == ".json" else _parse_yaml(data)
        _check_size(options)
    except ImportError as error:
        raise ShardingError(f"Reading {str(path)!r} needs PyYAML. Install that, or use a .json file.") from error
    except Exception as error:  # each parser has errors of its own
        cause = f"it has over {MAX_DEPTH} levels" if isinstance(error, RecursionError) else str(error)[:500]
        raise ShardingError(f"{str(path)!r} cannot be read: {cause}") from error
    if not isinstance(options, dict) or not all(isinstance(name, str) for name in options):
        raise ShardingError(f'{str(path)!r} must map option names to values, as in {{"param_dtype": "bf16"}}.')
    return options


def _limit(count: int, most: int, what: str) -> None:
    if count > most:
        raise ValueError(f"it has over {most:,} {what}, too many for a file of options.")


def _check_size(options: Any) -> None:
    waiting, count = [(options, 1)], 0
    while waiting:
        (value, depth), count = waiting.pop(), count + 1
        _limit(count, MAX_VALUES, "values")
        _limit(depth, MAX_DEPTH, "levels")
        if isinstance(value, str):
            _limit(len(value), MAX_LENGTH, "characters in one value")
        elif isinstance(value, (dict, list)):
            waiting += [(item, depth + 1) for item in ([*value, *value.values()] if isinstance(value, dict) else value)]


def _parse_yaml(data: bytes) -> Any:
    yaml: Any = importlib.import_module("yaml")

    class OptionsLoader(yaml.SafeLoader):  # type: ignore[misc]
        """Counts as it reads: nested aliases and merge keys multiply, and long numbers are slow to build."""

        values = 0

        def compose_node(self, parent: Any, index: Any) -> Any:
            before, is_alias = self.values, self.check_event(yaml.AliasEvent)
            node = super().compose_node(parent, index)
            if is_alias:
                self.values += getattr(node, "size", MAX_VALUES)  # one that holds itself has no size yet
            else:
                self.values += 1
                node.size = self.values - before
            _limit(self.values, MAX_VALUES, "values with its aliases written out")
            if isinstance(node, yaml.ScalarNode):
                _limit(len(node.value), MAX_LENGTH, "characters in one value")
            return node

    OptionsLoader.add_implicit_resolver("tag:yaml.org,2002:float", _WITH_EXPONENT, list("-+.0123456789"))
    return yaml.load(data, OptionsLoader)
