"""The command line of the matrix, which needs only uv and git, and of the check on one GPU."""

from __future__ import annotations

import argparse
import json
import signal
import sys
from pathlib import Path

from compat import page, records, runner, toxini
from compat.environments import InstallError, find_ready
from compat.gpu import check, kit, section
from compat.gpu.summary import ResultError, summarise
from compat.matrix import STEPS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m compat")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("generate", help="update tox.ini and docs/compatibility.md")
    commands.add_parser("steps", help="print the steps as a JSON list")
    run = commands.add_parser("run", help="test the current commit and record the results")
    run.add_argument("steps", nargs="*", metavar="STEP", help=f"any of {', '.join(STEPS)}; all by default")
    run.add_argument("--ready", nargs="+", type=Path, default=[], metavar="FOLDER", help="environments that have torch")
    run.add_argument("--again", action="store_true", help="also run what has passed")
    run.add_argument("--keep-since", metavar="COMMIT", help="keep passes from this commit or a later one")
    run.add_argument("--core", action="store_true", help="run only the core suite")
    run.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    gpu = commands.add_parser("gpu-check", help="run the core suite and a benchmark on this Python's GPU")
    gpu.add_argument("--output", type=Path, default=check.OUTPUT, metavar="FOLDER", help="for the result and the log")
    gpu.add_argument("--seconds", type=_positive, default=check.SECONDS, help="the deadline, by default %(default)s")
    gpu.add_argument("--workers", type=_positive, help="test files at a time; by default what cores and memory allow")
    commands.add_parser("gpu-kit", help="pack what gpu-check needs on a machine with no network")
    take = commands.add_parser("take", help="record a result of gpu-check, and update docs/compatibility.md")
    take.add_argument("result", type=Path, metavar="FILE")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _check_gpu(parser: argparse.ArgumentParser, given: argparse.Namespace) -> int:
    output = given.output.resolve()
    try:
        result = check.run(output, given.seconds, given.workers)
        record = summarise(result)
    except (ModuleNotFoundError, OSError) as error:
        parser.error(str(error))
    except ResultError as error:
        parser.error(f"{error}\n{(output / check.LOG).read_text(errors='replace').strip()}")
    print(f"\n{section.describe([record])}\n\nThe log is {output / check.LOG}.")
    print(f"To record the result: python -m compat take {result}")
    return 0 if record["status"] == records.PASSED else 1


def _take(parser: argparse.ArgumentParser, given: argparse.Namespace) -> int:
    try:
        record = summarise(given.result)
    except ResultError as error:
        parser.error(str(error))
    print(section.describe([record]))
    records.write_check(record)
    page.write()
    return 0


def _run(parser: argparse.ArgumentParser, given: argparse.Namespace) -> int:
    for step in given.steps:
        if step not in STEPS:
            parser.error(f"there is no step {step!r}. The steps are {', '.join(STEPS)}")
    commit = runner.git("rev-parse", "HEAD")
    if commit is None:
        parser.error("the matrix tests a commit, so it needs a git clone")
    if given.keep_since and runner.git("rev-parse", "--verify", f"{given.keep_since}^{{commit}}") is None:
        parser.error(f"there is no commit {given.keep_since!r}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    try:
        options = runner.Options(find_ready(given.ready), given.device, given.core, given.again, given.keep_since)
        return 0 if runner.run(given.steps or STEPS, commit, options) else 1
    except InstallError as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        print("interrupted. Run it again, without --again, to continue.")
        return 130


def main() -> int:
    parser = _parser()
    given = parser.parse_args()
    if command := {"run": _run, "gpu-check": _check_gpu, "take": _take}.get(given.command):
        return command(parser, given)
    if given.command == "gpu-kit":
        print(f"Packed {kit.pack() / 2**20:.0f} MiB in {kit.FOLDER}.")
    elif given.command == "steps":
        print(json.dumps(STEPS))
    else:
        toxini.write()
        page.write()
    return 0


if __name__ == "__main__":
    sys.exit(main())
