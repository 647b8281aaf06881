"""Runs a Python command, and the Pythons that it starts, on simulated GPUs: python -m tests.simulator script.py"""

import argparse
import os
import subprocess
import sys
import tempfile

from . import activation, compiling, reporting


def main(arguments):
    parser = argparse.ArgumentParser(usage="python -m tests.simulator [--gpus N] (script.py | -m module | -c code) ...")
    parser.add_argument("--gpus", type=int, default=8, choices=range(1, 17), metavar="N", help="8 by default")
    # Whatever follows our one option is Python's, even if it looks like ours.
    ours = {"--gpus": 2, "--help": 1, "-h": 1}.get(arguments[0], arguments[0].startswith("--gpus=")) if arguments else 0
    gpus, command = parser.parse_args(arguments[:ours]).gpus, arguments[ours:]
    if not command:
        parser.error("name a command to run")
    compiling.shim()
    with tempfile.NamedTemporaryFile("r") as log:
        environment = {**os.environ, **activation.environment(gpus), reporting.LOG: log.name}
        status = subprocess.call([sys.executable, *command], env=environment)
        count = len(log.readlines())
    if count:  # even those of a process that was killed, or whose status nobody read
        print(f"The simulated GPU saw faults: {count}", file=sys.stderr)
    return status or (reporting.STATUS if count else 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
