"""Runs a released package's own training entry point, unedited, by itself and under `anyshard run`.

A test describes a `Job` and calls `check(job, tmp_path)`. Each run has 2 ranks and a copy of the folder before it:

    data -> stock -> stock resumed          the expected weights
    data -> B -> B resumed on the next      for each backend B
            stock -> resumed by us          and our first run resumed by the stock script

A job with an `opening` has that stock run between `data` and the rest.

With DOWNSTREAM_RECORD=1 the result goes to results/, from which table.py writes docs/downstream.md.
The tox environments that run these tests carry the label `downstream`.
"""

import dataclasses
import importlib.metadata
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from anyshard.formats.detect import Hints, open_checkpoint
from anyshard.versions import fsdp2

ROOT, RESULTS = Path(__file__).parents[2], Path(__file__).parent / "results"
CPU, SIMULATED = "CPU", "simulated GPU"
#: The simulated GPU's exit status for a run that was right, but for its use of streams.
RACE = 70
BACKENDS = ["fairscale", "fsdp1", *["fsdp2"] * (not fsdp2.why_missing())]
STOCK = """
sys.path.insert(0, os.path.dirname(sys.argv[0]))
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
except SystemExit as ending:
    if ending.code:
        raise
sys.stdout.flush()
os._exit(0)  # torch's gloo, under the simulated NCCL, may abort while Python shuts down
"""
OURS = "sys.argv[:0] = ['anyshard', 'run', '--backend', '{}']; runpy.run_module('anyshard', run_name='__main__')"


def weights_in(path):
    tensors = open_checkpoint(path, Hints(weights_only=True)).tensors
    return {name: tensor.whole() for name, tensor in tensors.items()}


@dataclasses.dataclass
class Job:
    #: Its row in the table.
    name: str
    script: Path
    #: Of the first run and of the one that resumes, each split at spaces.
    arguments: tuple
    #: The checkpoint after each, as a pattern within the run's folder. The last match by name counts.
    checkpoints: tuple
    #: Writes data and configs into the folder that it is given.
    prepare: object = lambda folder: None
    read: object = weights_in
    #: Its first group finds the evaluation's figures in the log. None if the entry point does not evaluate.
    metric: object = None
    #: Whose versions the table gives, beside torch's.
    packages: tuple = ()
    stock_device: str = CPU
    device: str = CPU
    #: Code to run before the script: in all runs, and in the stock ones alone. `note` must own up to both.
    prelude: str = ""
    stock_prelude: str = ""
    python_path: tuple = ()
    #: True if the script starts its ranks itself, and not through torchrun. The preludes then do not reach them.
    spawns: bool = False
    tolerance: float = 1e-5
    #: False where the stock script cannot resume, not even its own run. Ours are then held to one stock run of `whole`.
    stock_resumes: bool = True
    #: The arguments of one run that is as long as both.
    whole: str = ""
    #: False where a checkpoint holds each rank's own flat pieces, which only its writer's wrapper takes.
    stock_resumes_ours: bool = True
    #: False where, for that reason, we do not take the stock run's either.
    resumes_stock: bool = True
    #: The arguments of a stock run from whose checkpoint all start, where initial weights are drawn shard by shard.
    opening: str = ""
    note: str = ""


def run(job, start, folder, arguments, backend=None):
    """In a copy of the folder `start`, with the stock package if there is no backend. Returns the log."""
    shutil.copytree(start, folder, symlinks=True)
    ending = OURS.format(backend) if backend else job.stock_prelude + STOCK
    program = f"import os, runpy, sys\nsys.argv.pop(0)\n{job.prelude}\n{ending}"
    command = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2", "--no_python", sys.executable]
    command = [] if job.spawns else command
    command += ["-c", program, str(job.script), *arguments.split()]
    if (job.device if backend else job.stock_device) == SIMULATED:
        command = ["-m", "tests.simulator", "--gpus", "2", *command]
    path = os.pathsep.join([str(ROOT), *map(str, job.python_path), os.environ.get("PYTHONPATH", "")])
    with (folder / "log").open("w") as log:
        ranks = subprocess.Popen(
            [sys.executable, *command],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": path},
            stdout=log,
            stderr=subprocess.STDOUT,
        )
        try:
            ranks.wait(timeout=900)
        except subprocess.TimeoutExpired:
            ranks.send_signal(signal.SIGTERM)  # which torchrun passes on to the ranks
            ranks.wait()
    text = (folder / "log").read_text(errors="replace")
    has_ended_well = ranks.returncode == 0 or (ranks.returncode == RACE and not backend)  # torch's FSDP1 has some
    assert has_ended_well, f"{text[-6000:]}\nThe run in {folder} failed."
    assert not backend or f" on {backend}: " in text, f"{text[-6000:]}\nThe run in {folder} sharded nothing."
    return text


def distance(first, second):
    assert first and first.keys() == second.keys()
    differences = [(first[name].double() - second[name].double()).abs().max().item() for name in first]
    assert all(each == each for each in differences), "a weight is not a number"
    return max(differences)


def check(job, work, backends=BACKENDS, crosses=True):
    """`backends` and `crosses` cut it short, as for a quick run, which is not recorded."""
    (work / "data").mkdir(parents=True)
    job.prepare(work / "data")
    beginning = "opening" if job.opening else "data"
    if job.opening:
        run(job, work / "data", work / "opening", job.opening)

    def go(start, name, number, backend=None, arguments=None):
        log = run(job, work / start, work / name, arguments or job.arguments[number], backend)
        figures = [float(each) for each in re.findall(job.metric, log)] if job.metric else []
        assert figures or not job.metric, f"The run in {work / name} did not evaluate."
        return job.read(max((work / name).glob(job.checkpoints[number]))), figures[-1:]

    def compare(label, result, expected):
        difference = distance(result[0], expected[0])
        assert difference <= job.tolerance, f"{label}: the weights differ by {difference:.1e}"
        for ours, stock in zip(result[1], expected[1]):
            assert abs(ours - stock) <= 10 * job.tolerance * max(1, abs(stock)), f"{label}: {ours}, not {stock}"
        return difference

    first = go(beginning, "stock", 0)
    second = go("stock", "stock_resumed", 1) if job.stock_resumes else go(beginning, "stock_whole", 1, None, job.whole)
    floats = [name for name, tensor in first[0].items() if tensor.is_floating_point()]  # a counter always moves
    moved = distance(*({name: weights[name] for name in floats} for weights in (first[0], second[0])))
    assert moved > 10 * job.tolerance, "the second run must move the weights, or a wrong resume would pass"

    trained, resumed, crossed = {}, {}, {}
    for backend in backends:
        following = BACKENDS[(BACKENDS.index(backend) + 1) % len(BACKENDS)]
        trained[backend] = compare(backend, go(beginning, backend, 0, backend), first)
        label = f"{backend} to {following}"
        resumed[label] = compare(label, go(backend, f"{backend}_resumed", 1, following), second)
    if crosses and job.stock_resumes and job.resumes_stock:
        crossed["from stock"] = compare("from stock", go("stock", "from_stock", 1, backends[-1]), second)
    if crosses and job.stock_resumes and job.stock_resumes_ours:
        crossed["to stock"] = compare("to stock", go(backends[0], "to_stock", 1), second)

    if os.environ.get("DOWNSTREAM_RECORD") and crosses and backends == BACKENDS:
        versions = {name: importlib.metadata.version(name).partition("+")[0] for name in (*job.packages, "torch")}
        about = {key: getattr(job, key) for key in ("name", "device", "stock_device", "note")}
        figures = {"moved": moved, "trained": trained, "resumed": resumed, "crossed": crossed}
        record = {**about, "versions": versions, "evaluates": bool(job.metric), **figures}
        file = RESULTS / (re.sub(r"\W+", "-", job.name.lower()).strip("-") + ".json")
        file.write_text(json.dumps(record, indent=1) + "\n")
