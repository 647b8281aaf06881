"""Runs a released package's own training entry point, unedited, by itself and under `anyshard run`.

A test describes a `Job` and calls `check(job, tmp_path)`. `anyshard verify` makes all runs, and compares
each step and checkpoint with those of a stock run from the same folder:

    data -> stock, and each backend B
    B's files -> stock, and the backend after B       they resume ours
    the stock run's files -> stock, and a backend     they resume the stock run

`anyshard diff` then holds the weights of all that have resumed against those of the stock script alone.
A job with an `opening` has that stock run between `data` and the rest.

With DOWNSTREAM_RECORD=1 the result goes to results/, from which table.py writes docs/downstream.md.
The tox environments that run these tests carry the label `downstream`.
"""

import dataclasses
import fnmatch
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from anyshard.versions import fsdp2
from tests.simulator import activation

RESULTS = Path(__file__).parent / "results"
CPU, SIMULATED = "CPU", "simulated GPU"
BACKENDS = ["fairscale", "fsdp1", *["fsdp2"] * (not fsdp2.why_missing())]
ENTRY = """
import os, runpy, sys
is_stock = "anyshard.cli.run" not in sys.modules
sys.argv[0], sys.path[0] = {script!r}, os.path.dirname({script!r})
{prelude}
if is_stock:
    exec({stock_prelude!r})
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@dataclasses.dataclass
class Job:
    #: Its row in the table.
    name: str
    script: Path
    #: Of the first run and of the one that resumes, if the script can, each split at spaces.
    arguments: tuple
    #: The checkpoint after each, as a pattern within the run's folder. The last match by name counts.
    checkpoints: tuple
    #: Writes data and configs into the folder that it is given.
    prepare: object = lambda folder: None
    #: Patterns of saved tensors that are not compared.
    ignored: tuple = ()
    #: Its first group finds the evaluation's figures in the log. None if the entry point does not evaluate.
    metric: object = None
    #: Whose versions the table gives, beside torch's.
    packages: tuple = ()
    device: str = CPU
    ranks: int = 2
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
    #: The arguments of a stock run from whose checkpoint all start.
    opening: str = ""
    note: str = ""


def anyshard(*arguments, **options):
    """The report of a command that has had good input."""
    command = [sys.executable, "-m", "anyshard", arguments[0], "--json", *map(str, arguments[1:])]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def verify(job, start, kept, arguments, backends, has_stock=True, only_stock=False):
    """From a copy of the folder `start`. Returns each run's folder, which has `logs` and the `files` that it left."""
    entry = kept.parent / "entry.py"
    entry.write_text(ENTRY.format(script=str(job.script), prelude=job.prelude, stock_prelude=job.stock_prelude))
    environment = {**os.environ, **(activation.environment(job.ranks) if job.device == SIMULATED else {})}
    environment["PYTHONPATH"] = os.pathsep.join([*map(str, job.python_path), environment.get("PYTHONPATH", "")])
    flags = ["--in-copy", "--keep", kept, "--steps", 1000, "--backends", ",".join(backends), "--script", entry]
    flags += ["--world-size", job.ranks]
    flags += ["--spawns"] * job.spawns + ["--no-stock"] * (not has_stock) + [f"--ignore={each}" for each in job.ignored]
    report = anyshard("verify", *flags, "--", *arguments.split(), cwd=start, env=environment)
    runs = [run for run in report["runs"] if not (only_stock and run["backend"])]
    problems = [line for run in runs if run["message"] for line in (run["message"], *run["output"])]
    # torch's FSDP1 has races of its own, so the exit status does not tell ours.
    logs = (log for run in runs if run["backend"] for log in (kept / run["name"]).glob("logs/*"))
    problems += [
        line for log in logs for line in re.findall("simulated GPU, process.*", log.read_text(errors="replace"))
    ]
    assert not problems and (report["checkpoints"] or only_stock), "\n".join(
        [*problems, *report["notes"], f"The runs are in {kept}."]
    )
    return {run["name"]: kept / run["name"] for run in runs if run["status"] != "noise"}


def after(start, run):
    """The folder as that run has left it."""
    folder = shutil.copytree(run / "files", run / "folder", symlinks=True)

    def there_already(parent, names):
        paths = (folder / Path(parent, name).relative_to(start) for name in names)
        return [path.name for path in paths if path.is_symlink() or path.is_file()]

    return shutil.copytree(start, folder, symlinks=True, ignore=there_already, dirs_exist_ok=True)


def largest_difference(job, *checkpoints, ending=""):
    found = anyshard("diff", "--weights-only", *checkpoints)["differences"]
    found = [each for each in found if each["name"].endswith(ending)]
    found = [each for each in found if not any(fnmatch.fnmatch(each["name"], pattern) for pattern in job.ignored)]
    assert all(each["max_abs"] is not None for each in found), found
    return max((each["max_abs"] for each in found), default=0.0)


def metric_of(job, run):
    log = "".join(path.read_text(errors="replace") for path in sorted((run / "logs").iterdir(), reverse=True))
    figures = re.findall(job.metric, log)
    assert figures, f"The run in {run} did not evaluate."
    return float(figures[-1])


def check(job, work, backends=BACKENDS, crosses=True):
    """`backends` and `crosses` cut it short, as for a quick run. Returns the largest differences of the weights."""
    (start := work / "data").mkdir(parents=True)
    job.prepare(start)
    if job.opening:
        start = after(start, verify(job, start, work / "opening", job.opening, backends[:1], only_stock=True)["stock"])

    def checkpoint(run, number):
        return max((run / "files").glob(job.checkpoints[number]))

    def compare(run, stock, number):
        difference = largest_difference(job, checkpoint(run, number), checkpoint(stock, number))
        assert difference <= job.tolerance, f"The weights in {run} differ by {difference:.1e}"
        if job.metric:
            ours, expected = metric_of(job, run), metric_of(job, stock)
            assert abs(ours - expected) <= 10 * job.tolerance * max(1, abs(expected)), f"{run}: {ours}, not {expected}"
        return difference

    first = verify(job, start, work / "first", job.arguments[0], backends)
    trained = {backend: compare(first[backend], first["stock"], 0) for backend in backends}
    if len(job.arguments) == 1:
        return {"trained": trained}

    resumes, stock_resumes_ours = {}, job.stock_resumes and job.stock_resumes_ours
    for backend in backends:
        following = BACKENDS[(BACKENDS.index(backend) + 1) % len(BACKENDS)]
        folder, kept = after(start, first[backend]), work / f"from_{backend}"
        resumes[backend, following] = verify(job, folder, kept, job.arguments[1], [following], stock_resumes_ours)
    if not crosses:
        return {"trained": trained}

    crossed = {}
    if job.stock_resumes:
        folder, kept = after(start, first["stock"]), work / "from_stock"
        second = verify(job, folder, kept, job.arguments[1], backends[-1:], only_stock=not job.resumes_stock)
        if job.resumes_stock:
            crossed["from stock"] = compare(second[backends[-1]], second["stock"], 1)
    else:
        second = verify(job, start, work / "whole", job.whole, backends[-1:])
    resumed = {" to ".join(pair): compare(runs[pair[1]], second["stock"], 1) for pair, runs in resumes.items()}
    if stock_resumes_ours:
        crossed["to stock"] = max(compare(runs["stock"], second["stock"], 1) for runs in resumes.values())
    moved = largest_difference(job, checkpoint(first["stock"], 0), checkpoint(second["stock"], 1), ending="weight")
    assert moved > 10 * job.tolerance, "the second run must move the weights, or a wrong resume would pass"

    figures = {"moved": moved, "trained": trained, "resumed": resumed, "crossed": crossed}
    if os.environ.get("DOWNSTREAM_RECORD") and backends == BACKENDS:
        versions = {name: importlib.metadata.version(name).partition("+")[0] for name in (*job.packages, "torch")}
        about = {key: getattr(job, key) for key in ("name", "device", "note")}
        record = {**about, "versions": versions, "evaluates": bool(job.metric), **figures}
        file = RESULTS / (re.sub(r"\W+", "-", job.name.lower()).strip("-") + ".json")
        file.write_text(json.dumps(record, indent=1) + "\n")
    return figures
