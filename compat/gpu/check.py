"""The steps of `make gpu-check`. This process never imports torch, so nothing on the GPU can keep it from ending."""

from __future__ import annotations

import concurrent.futures
import os
import signal
import time
from pathlib import Path

from compat import runner
from compat.gpu import journal, kit, origin
from compat.gpu.session import Session
from compat.records import ROOT

OUTPUT, LOG = ROOT / "build" / "gpu-check", "log.txt"
#: With time to spare, in eight minutes, for ending the ranks.
SECONDS = 460
#: A generous guess at four ranks, each with a CUDA context and NCCL's buffers.
_BYTES_PER_WORKER = 6 * 2**30
#: Each runs in one process, so started late it would meet the deadline while the other workers stand idle.
LONGEST_FILES = (
    "tests/model/test_training.py",
    "tests/gpu/test_kernels.py",
    "tests/gpu/test_races.py",
    "tests/meshes/test_training.py",
    "tests/tensors/test_ddp_habits.py",
    "tests/programs/test_programs.py",
    "tests/ranks/test_signals.py",
    "tests/runtime/test_groups_and_budget.py",
    "tests/checkpoint/test_resume.py",
    "tests/state/test_subclasses.py",
    "tests/runtime/test_entry_points.py",
    "tests/runtime/test_ddp_defaults.py",
    "tests/backends/test_features.py",
    "tests/gpu/test_streams.py",
)
#: With these, an H100 would miss the deadline.
LEFT_OUT = (
    "tests/test_docs.py",
    "tests/tensors/test_functions.py",
    "tests/tensors/test_one_rank.py",
    "tests/meshes/test_owned.py",
    "tests/local/test_released_files.py",
)


def run(output: Path, seconds: float, workers: int | None) -> Path:
    """Returns the result file."""
    started, files = time.monotonic(), files_in_order()
    session = Session(output / "result.jsonl", output / LOG, started + seconds, _variables())
    output.mkdir(parents=True, exist_ok=True)
    for path in (session.result, session.log):
        path.write_bytes(b"")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: session.interrupted.set())
    steps = ["machine", "benchmark", *files]
    journal.append(session.result, "start", steps=steps, commit=origin.clean_commit(), digest=origin.digest())
    session.run("machine", "-m", "compat.gpu.machine", session.result, seconds=seconds / 4)
    machine = next((event for event in journal.read(session.result) if event["event"] == "machine"), None)
    if machine is not None:
        # Alone on the GPU, and first, since the tests can use up any time.
        session.run("benchmark", "-m", "compat.gpu.overhead", session.result, seconds=seconds / 4)
        # Ranks that share a GPU take turns on it, so an H100 ends less than a test each second with any workers.
        options = ("-m", "core", "--quick", "--device=cuda", "-p", "no:cacheprovider")
        # A file at a time, since its tests share fixtures.
        with concurrent.futures.ThreadPoolExecutor(workers or _workers(machine["free_bytes"])) as pool:
            list(pool.map(lambda file: session.run_tests(file, *options), files))
    journal.append(session.result, "end", seconds=round(time.monotonic() - started))
    return session.result


def files_in_order() -> list[str]:
    return [*LONGEST_FILES, *(file for file in runner.core_files(ROOT) if file not in LONGEST_FILES + LEFT_OUT)]


def _variables() -> dict[str, str]:
    path = [*filter(None, [os.environ.get("PYTHONPATH")]), ROOT / "adapters", ROOT, *kit.supplements()]
    return {
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # the machine's own plugins could touch CUDA before the ranks fork
        "PYTEST_ADDOPTS": "",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN"),
    }


def _workers(free_bytes: int | None) -> int:
    by_cores = len(os.sched_getaffinity(0)) // 2
    return max(1, by_cores if free_bytes is None else min(by_cores, free_bytes // _BYTES_PER_WORKER))
