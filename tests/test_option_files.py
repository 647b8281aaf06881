"""Options as people write them in a file, and files past the limits."""

import json

import pytest
import yaml

from anyshard import ShardConfig, ShardingError
from anyshard.cli.options_file import MAX_BYTES
from anyshard.cli.sharding import read_options


def multiplying(first, line):
    return f"a0: &a0 {first}\n" + "".join(f"a{i + 1}: &a{i + 1} {line % ','.join([f'*a{i}'] * 9)}\n" for i in range(6))


ALIASES = multiplying("[x, x]", "[%s]")
REFUSED = {
    "aliases.yaml": (ALIASES, "aliases written out"),
    "merges.yaml": (multiplying("{x: 1}", "{<<: [%s]}"), "aliases written out"),
    "itself.yaml": ("units: &a [*a]", "aliases written out"),
    "number.yaml": ("min_params: 1" + ":1" * 5000, "characters in one value"),
    "huge.yaml": ("timeout: 0x" + "f" * 4000, "timeout=a huge number"),
    "deep.yaml": ("units: " + "[" * 30 + "]" * 30, "20 levels"),
    "deep.json": ("[" * 100_000, "20 levels"),
    "large.json": (" " * (MAX_BYTES + 1), "bytes"),
    "many.json": (json.dumps({"units": [1] * 20_000}), "10,000 values"),
    "long.json": (json.dumps({"units": [1] * 9000}), "units=.1, 1"),
    "format.json": (json.dumps({"checkpoint_format": ["x" * 4000] * 200}), "checkpoint_format="),
    "name.json": (json.dumps({"x" * 4000: 1}), "Unknown option"),
    "code.yaml": ("init: !!python/name:os.getcwd", "cannot be read"),
    "fraction.yaml": ("min_params: 15e-1", "whole number"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_is_short_and_names_the_cause(tmp_path, name):
    text, cause = REFUSED[name]
    (tmp_path / name).write_text(text)
    with pytest.raises(ShardingError, match=cause) as caught:
        read_options(tmp_path / name)
    assert len(str(caught.value)) < 2000


@pytest.mark.parametrize("number", ["1e8", "1E+8", "1.0e8", "100_000_000", '"1e8"'])
def test_numbers_as_people_write_them(tmp_path, number):
    text = f"min_params: {number}\ntimeout: {number}\nunits: &blocks [Block]\nroots: *blocks\ncompile: {{x: 1e-3}}"
    (tmp_path / "o.yaml").write_text(text)
    ours = ShardConfig.from_dict(read_options(tmp_path / "o.yaml"))
    assert (ours.min_params, ours.timeout, ours.roots, ours.compile) == (10**8, 1e8, ("Block",), {"x": 0.001})
    assert ShardConfig.from_dict(yaml.safe_load(text)).min_params == 10**8


def test_a_value_from_the_users_own_parser_is_not_written_out():
    value = yaml.safe_load(ALIASES)["a6"]
    for name in set(ShardConfig().to_dict()) - {"process_group", "mesh"}:
        with pytest.raises(ShardingError, match=f"^{name}=") as caught:
            ShardConfig(**{name: value})
        assert len(str(caught.value)) < 1000
