"""The file that `--config` names."""

from __future__ import annotations

import importlib
import json
from pathlib import Path
from typing import Any

from anyshard.errors import ShardingError

_MAX_CONFIG_BYTES = 1 << 20


def read_options_file(path: Path, hint: str = "") -> dict[str, Any]:
    suffix = path.suffix.lower()
    if suffix not in (".json", ".yaml", ".yml"):
        raise ShardingError(f"--config takes anyshard's options as a .json or .yaml file, and got {str(path)!r}.{hint}")
    if path.stat().st_size > _MAX_CONFIG_BYTES:
        raise ShardingError(f"{str(path)!r} is over {_MAX_CONFIG_BYTES:,} bytes, too large for a file of options.")
    try:
        parse = json.loads if suffix == ".json" else importlib.import_module("yaml").safe_load
    except ImportError as error:
        raise ShardingError(f"Reading {str(path)!r} needs PyYAML. Install that, or use a .json file.") from error
    try:
        options = parse(path.read_bytes())
    except Exception as error:  # each parser has errors of its own
        raise ShardingError(f"{str(path)!r} cannot be read: {error}") from error
    if not isinstance(options, dict) or not all(isinstance(name, str) for name in options):
        raise ShardingError(f'{str(path)!r} must map option names to values, as in {{"param_dtype": "bf16"}}.')
    return options
