"""Runs `anyshard scan` on files that a test writes."""

import json
import re
import textwrap

from click.testing import CliRunner

from anyshard.cli import main

FAIRSCALE = "from fairscale.nn import FullyShardedDataParallel as FSDP\n"
FSDP1 = "from torch.distributed.fsdp import FullyShardedDataParallel as FSDP\n"
FSDP2 = "from torch.distributed.fsdp import fully_shard as FSDP\n"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())


def scan(*arguments):
    result = CliRunner().invoke(main, ["scan", *map(str, arguments)], catch_exceptions=False)
    assert "Traceback" not in result.output
    return result


def report_of(*arguments):
    result = scan(*arguments, "--json")
    report = json.loads(result.stdout)
    is_tied = any(each["backend"] != "ddp" for each in report["findings"])
    assert result.exit_code == bool(is_tied or report["skipped"])
    return report


def assert_finds_what_is_marked(folder, files, field, keep):
    """A comment such as `#> fsdp1` gives that field of the findings on its line. Other lines must have none."""
    write(folder, files)
    marked = {
        (str(folder / name), number, value)
        for name in files
        for number, line in enumerate((folder / name).read_text().splitlines(), 1)
        for value in "".join(re.findall(r"#>(.*)", line)).split()
    }
    report = report_of(folder)
    assert not report["skipped"]
    assert {(each["file"], each["line"], each[field]) for each in report["findings"] if keep(each)} == marked
    return report
