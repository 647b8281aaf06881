"""The matrix's command line. It needs only uv, and git."""

from __future__ import annotations

import argparse
import json
import signal
import sys
from pathlib import Path

from compat import page, runner, toxini
from compat.environments import InstallError, find_ready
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
    return parser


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
    if given.command == "run":
        return _run(parser, given)
    if given.command == "steps":
        print(json.dumps(STEPS))
    else:
        toxini.write()
        page.write()
    return 0


if __name__ == "__main__":
    sys.exit(main())
