"""`anyshard verify --script` on whole scripts."""

import functools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from anyshard.verification.sandbox.seccomp import is_supported
from anyshard.verification.scripts.pieces import Numbering, sources_of
from anyshard.verification.scripts.summaries import Summary, summarise
from cli.commands import anyshard_command
from parity import TORCH
from ranks import on_gpu
from simulator import activation
from test_docs import PROJECT, blocks_of, first_command_of

SCRIPTS = Path(__file__).parent / "scripts"
FAULTY = ("--steps", 4, "--script", SCRIPTS / "with_faults.py", "--")
pytestmark = [
    pytest.mark.skipif(not is_supported(), reason="it needs Linux"),
    pytest.mark.skipif(on_gpu(), reason="these scripts choose their device themselves"),
]
slow = pytest.mark.skipif('config.getoption("--quick")', reason="each run imports torch anew on each rank")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "job").mkdir()
    monkeypatch.chdir(tmp_path / "job")
    return tmp_path / "job"


def runs_of(done):
    return {run["name"]: run for run in done.report["runs"]}


def place_of(run):
    return tuple(run[key] for key in ("status", "what", "step", "parameter", "file"))


def test_a_wrong_scale_a_stale_save_and_a_skipped_step_are_each_named(folder, tmp_path):
    flags = (
        "--backends",
        "fsdp1,fairscale,ddp",
        "--json",
        "--plot",
        tmp_path / "runs.svg",
        "--keep",
        tmp_path / "kept",
    )
    done = anyshard_command("verify", *flags, *FAULTY, "fsdp1=scale", "fairscale=stale", "ddp=skip")
    runs = runs_of(done)
    assert (done.status, done.report["same"], done.report["reference"]) == (1, False, "stock")
    assert place_of(runs["fsdp1"]) == ("differs", "gradient", 2, "2.weight", None)
    assert "It is 2 times as large" in runs["fsdp1"]["message"]
    assert place_of(runs["fairscale"]) == ("differs", "checkpoint", None, "0.weight", "out/last.pt")
    assert "the weight before the first step, and should be that after step 4" in runs["fairscale"]["message"]
    assert runs["fairscale"]["errors"] == {"gradient": [0] * 4, "weight": [0] * 4}
    assert place_of(runs["ddp"]) == ("differs", "weight", 3, "0.weight", None)
    assert "the step was skipped" in runs["ddp"]["message"]
    assert all(runs[name]["peak_bytes"] and runs[name]["step_seconds"] for name in ("stock", "fsdp1"))
    assert "median step time" in (tmp_path / "runs.svg").read_text()
    assert not os.listdir(folder) and (tmp_path / "kept/stock/files/out/last.pt").is_file()


@slow
def test_a_step_that_is_never_called_is_found_at_its_place():
    done = anyshard_command("verify", "--backends", "fsdp1", "--json", *FAULTY, "fsdp1=no-call")
    assert place_of(runs_of(done)["fsdp1"])[:3] == ("differs", "gradient", 3)


@slow
def test_without_a_stock_run_the_backends_are_compared_with_each_other():
    done = anyshard_command("verify", "--backends", "fsdp1", *FAULTY, "stock=crash")
    assert done.status == 0 and done.out.endswith("No differences.\n")
    assert "The stock run cannot run" in done.out and "this run cannot run" in done.out
    assert [line.split()[-1] for line in done.out.splitlines()[4:8]] == ["fails", "reference", "noise", "same"]


@slow
def test_untrained_weights_are_found_even_if_all_backends_save_them():
    faults = ("fsdp1=stale", "ddp=stale")
    done = anyshard_command("verify", "--backends", "fsdp1,ddp", "--no-stock", *FAULTY, *faults)
    assert done.status == 1 and "no file has trained weights" in done.out


@slow
def test_a_backend_that_fails_or_a_script_that_cannot_repeat_itself_does_not_pass():
    done = anyshard_command("verify", "--backends", "fsdp1", *FAULTY, "fsdp1=crash")
    assert done.status == 1 and "fsdp1 fails before its first step" in done.out
    done = anyshard_command("verify", "--backends", "fsdp1", *FAULTY, "stock=chance")
    assert done.status == 2 and "differ too much at their first step" in done.err


@slow
@pytest.mark.parametrize(
    "flags", ["ddp", "ddp --bf16", "fsdp2", "fsdp1", "fsdp1-orig", "fairscale", "fairscale-unflat"]
)
def test_a_script_for_each_wrapper_gives_its_stock_numbers(flags, folder, monkeypatch):
    if flags == "fsdp2" and TORCH < (2, 6):
        pytest.skip("the script is written for the FSDP2 of torch 2.6")
    if flags.startswith(("fsdp1", "fairscale")):
        if torch.version.cuda or TORCH < (2, 1):
            pytest.skip("the stock run needs a GPU, and the simulated one needs a later CPU build of torch")
        for name, value in activation.environment(3).items():
            monkeypatch.setenv(name, value)
    script = ("--script", SCRIPTS / "by_hand.py", "--", *flags.split())
    done = anyshard_command("verify", "--backends", "fsdp1", "--world-size", 3, "--steps", 4, "--json", *script)
    assert [run["status"] for run in done.report["runs"]] == ["reference", "noise", "same"], done.out
    assert (done.status, done.report["steps"], len(done.report["checkpoints"])) == (0, 4, 2)
    assert done.report["dtype"] == ("bfloat16" if "--bf16" in flags else "float32") and not os.listdir(folder)


@slow
def test_a_scratch_folder_or_a_copy_lets_a_script_run_that_would_overwrite(folder):
    (folder / "out/2").mkdir(parents=True)
    (folder / "out/2/last.pt").write_text("a month of training")
    common = ("--backends", "fsdp1", "--steps", 2, "--script", SCRIPTS / "by_hand.py")
    assert "compared: '{scratch}/2/last.pt'" in anyshard_command("verify", *common, "--", "ddp", "--out={scratch}").out
    assert "compared: 'out/2/last.pt'" in anyshard_command("verify", "--in-copy", *common, "ddp").out
    assert (folder / "out/2/last.pt").read_text() == "a month of training"


WARMING_UP = """
import torch
torch.distributed.init_process_group("gloo")
model = torch.nn.Linear(4, 4)
for wrap in torch.nn.Module.train, torch.nn.parallel.DistributedDataParallel:
    model = wrap(model)
    model(torch.ones(4)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    model.zero_grad()
"""


@slow
def test_a_model_may_train_before_it_is_wrapped(folder):
    (folder / "train.py").write_text(WARMING_UP)
    done = anyshard_command("verify", "--backends", "fsdp1", "--world-size", 1, "--script", "train.py")
    assert done.status == 0, done.out


LOADING_STATE = """
import torch, torch.distributed as dist
from torch.distributed.checkpoint.state_dict import set_optimizer_state_dict
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(5, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
state = {name: {"momentum_buffer": torch.ones(each.shape)} for name, each in model.module.named_parameters()}
groups = [{**optimizer.param_groups[0], "params": list(state)}]
set_optimizer_state_dict(model, optimizer, {"state": state, "param_groups": groups})
for _ in range(2):
    model(torch.randn(4, 5)).square().mean().backward()
    optimizer.step()
"""


@slow
@pytest.mark.skipif(TORCH < (2, 2), reason="the state-dict API came with torch 2.2")
def test_the_step_by_which_torch_makes_an_optimizers_state_does_not_count(folder):
    (folder / "train.py").write_text(LOADING_STATE)
    done = anyshard_command("verify", "--backends", "fsdp1", "--json", "--script", "train.py")
    assert done.status == 0 and {run["steps"] for run in done.report["runs"]} == {2}, done.report


BUSY_AT_THE_END = """
import gc, time, torch, torch.distributed as dist, torch.distributed.nn
torch.optim.SGD([torch.zeros(1)], lr=1)  # what it imports would hold the group, as a default argument
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(5, 3))
model(torch.randn(4, 5)).square().mean().backward()
torch.optim.SGD(model.parameters(), lr=0.1).step()
time.sleep(dist.get_rank())
dist.all_reduce(torch.ones(1), async_op=True)
dist.destroy_process_group()
del model
gc.collect()
"""


@slow
def test_a_stock_run_ends_though_gloo_is_busy_when_ddp_is_freed(folder):
    (folder / "train.py").write_text(BUSY_AT_THE_END)
    done = anyshard_command("verify", "--backends", "fsdp1", "--json", "--timeout", 60, "--script", "train.py")
    assert (done.status, done.report["reference"]) == (0, "stock"), done.report


def test_a_script_that_would_overwrite_is_stopped_with_advice(folder):
    (folder / "best.pt").write_text("a month of training")
    (folder / "train.py").write_text("open('new.log', 'w')\ntry: open('best.pt', 'w')\nexcept BaseException: pass")
    done = anyshard_command("verify", "--keep", "../kept", "--script", "train.py")
    assert (folder.parent / "kept/stock/logs/0.log").exists()
    assert done.status == 2 and f"would overwrite '{folder}/best.pt'" in done.err and "{scratch}" in done.err
    assert (folder / "best.pt").read_text() == "a month of training"
    assert sorted(os.listdir(folder)) == ["best.pt", "train.py"]


def test_a_script_that_hangs_or_never_steps_is_bad_input(folder):
    (folder / "tools").mkdir()
    (folder / "tools/idle.py").write_text("import sys, time; print('\\x1b[2Jbusy'); time.sleep(float(sys.argv[1]))")
    flags = ("--backends", "ddp", "--world-size", 1, "--timeout", 0.5, "-m", "tools.idle")
    assert "stock fails before its first step: nothing has stepped" in anyshard_command("verify", *flags, 100).err
    done = anyshard_command("verify", *flags, 0)
    assert done.status == 2 and "without the step of a torch optimizer" in done.err and "\x1b" not in done.err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_all_processes_end_and_their_files_go_when_the_command_is_interrupted(number, folder):
    (folder / "train.py").write_text(
        "import os, time\n"
        "if not os.fork():\n"
        "    os.setsid()\n"
        "    os.fork() and os._exit(0)\n"
        "open(f'{os.getpid()}.pid', 'w')\n"
        "time.sleep(600)\n"
    )
    command = [sys.executable, "-m", "anyshard", "verify", "--backends", "ddp", "--script", "train.py"]
    hear = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=hear) as verify:
        while len(files := list(folder.glob("*.pid"))) < 4:
            assert verify.poll() is None
            time.sleep(0.05)
        verify.send_signal(number)
        assert "Traceback" not in verify.communicate(timeout=60)[1]  # which waits for the keeper too
    assert not any(psutil.pid_exists(int(file.stem)) for file in files)
    assert os.listdir(folder) == ["train.py"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("", "--script, or one MODEL and its --loss"),
        ("--script absent.py", "does not exist"),
        ("-m absent.module", "is no module"),
        ("--script a.py -m a", "not both"),
        ("--script a.py --loss a.py:loss", "--loss goes only with a MODEL"),
        ("a.py:build --loss a.py:loss --in-copy", "--in-copy goes only with --script"),
        ("--script a.py --steps 0", "steps=0 is not valid"),
        ("--script a.py --timeout -1", "timeout"),
        ("--script a.py --backends fsdp3", "fsdp3"),
        ("--script a.py --keep .", "is not empty"),
        ("--script a.py --plot old.png", "changes no file"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(arguments, said, folder):
    for name in "a.py", "old.png":
        (folder / name).touch()
    done = anyshard_command("verify", *arguments.split())
    assert (done.status, done.out) == (2, "") and said in done.err and "starting" not in done.err


def test_the_parameters_of_several_optimizers_have_names_of_their_own():
    generator, critic = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
    loose, numbering = [torch.zeros(1, requires_grad=True) for _ in range(2)], Numbering()
    groups = [generator.weight, loose[0]], [critic.weight, loose[1]], [generator.bias]
    names = [[each.name for each in sources_of(torch.optim.SGD(group, 1), numbering)] for group in groups]
    assert names == [["weight", "tensor 1 of no module"], ["weight of model 2", "tensor 2 of no module"], ["bias"]]


def summary_of(tensor, *cuts):
    parts = zip(tensor.flatten().tensor_split(cuts), (0, *cuts))
    return Summary.of_parts(tensor.numel(), (summarise(part, start).tolist() for part, start in parts))


def test_a_summary_does_not_depend_on_the_split_and_measures_any_difference():
    whole = torch.randn(301, 1024, generator=torch.Generator().manual_seed(0))
    assert summary_of(whole).is_same(summary_of(whole, 0, 7, 7, 100_003))
    one, swapped = whole.clone(), whole.clone()
    one[200, 3] += 1e-3
    swapped[[0, 150]] = whole[[150, 0]]
    for other in one, swapped, whole * 1.001, whole + 1e-3, -whole, whole.t(), whole.bfloat16():
        true = (other.flatten().double() - whole.flatten()).square().mean().sqrt()
        assert 0.5 < summary_of(other).distance(summary_of(whole)) / true < 1.5
    assert summary_of(whole / 0).distance(summary_of(whole)) == float("inf")


@slow
def test_the_command_of_the_page_runs(monkeypatch):
    monkeypatch.chdir(PROJECT)
    done = anyshard_command(*first_command_of("verify")[1:])
    assert done.status == 0 and done.out.splitlines()[-2:] == blocks_of("verify", "console")[0].splitlines()[-2:]
