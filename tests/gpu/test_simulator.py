"""The simulated GPU itself: each rule fires when it is broken, and only then."""

import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import simulator
from ranks import device, on_ranks
from test_docs import first_command_of

pytestmark = pytest.mark.simulated


def ones():
    return torch.ones(4, device=device())


def read_on_a_side_stream(guarded):
    side, values = torch.cuda.Stream(), ones()
    if guarded:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values + 1
    values.record_stream(side)


def free_while_it_is_read(guarded):
    side, values = torch.cuda.Stream(), ones()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values + 1
    if guarded:
        values.record_stream(side)
    del values
    ones()


def write_while_it_is_uploaded(guarded):
    pinned = torch.ones(4).pin_memory()
    pinned.to(device(), non_blocking=True)
    if guarded:
        torch.cuda.current_stream().record_event().synchronize()
    pinned.add_(1)


def read_while_it_is_downloaded(guarded):
    torch.ones(4).pin_memory().copy_(ones(), non_blocking=not guarded).sum()


@pytest.mark.parametrize(
    "code, kind",
    [
        (read_on_a_side_stream, "race"),
        (free_while_it_is_read, "reuse after free"),
        (write_while_it_is_uploaded, "race"),
        (read_while_it_is_downloaded, "race"),
    ],
)
@on_ranks(1)
def test_a_fault_is_seen_unless_it_is_guarded_against(code, kind):
    code(guarded=True)
    assert not simulator.faults()
    with simulator.expecting_faults() as faults:
        code(guarded=False)
    assert faults and all(fault.startswith(kind) and "test_simulator.py" in fault for fault in faults)


@on_ranks(1)
def test_it_refuses_what_cuda_refuses():
    with pytest.raises(RuntimeError, match="same device"):
        ones() + torch.ones(4)
    freed = ones()
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        freed.sum()
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.cuda.set_device(torch.cuda.device_count())


@on_ranks(1)
def test_a_kernel_keeps_an_argument_that_only_it_holds():
    values = torch.tensor([1 + 2j, 3 + 4j], device=device())
    assert (values * values.conj()).tolist() == [5, 25]  # torch passes a temporary copy of the conjugate


@on_ranks(1)
def test_backward_runs_on_the_thread_of_the_device():
    threads, loss = [], nn.Linear(4, 1).to(device())(ones()).sum()
    loss.register_hook(lambda gradient: threads.append(threading.get_ident()))
    loss.backward()
    assert threads and threads != [threading.get_ident()]


@on_ranks(1)
def test_a_recording_counts_waits_copies_and_memory():
    side, before = torch.cuda.Stream(), torch.cuda.memory_allocated()
    with simulator.recording() as record:
        for _ in range(3):
            values = torch.ones(100).to(device(), non_blocking=True)
            with torch.cuda.stream(side):
                ones()
            values.record_stream(side)
            del values
        ones().sum().item()
    assert [(wait.reason, wait.place.split(":")[0]) for wait in record.host_waits] == [
        ("_local_scalar_dense", "test_simulator.py")
    ]
    assert record.bytes_copied() == 3 * 400
    assert (record.peak_memory - before, record.worst_memory - before) == (400 + 16, 3 * 400 + 20)


def launch(code, *options):
    command = [sys.executable, "-m", "tests.simulator", *options, "-c", textwrap.dedent(code)]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)


def test_the_launcher_fails_for_a_fault_in_any_python_that_it_started():
    child = """import torch
values = torch.ones(4, device="cuda")
with torch.cuda.stream(torch.cuda.Stream()):
    print(torch.cuda.device_count(), (values + 1).device)"""
    done = launch(f"import subprocess, sys; print(subprocess.call([sys.executable, '-c', {child!r}]))", "--gpus", "3")
    assert (done.returncode, done.stdout) == (70, "3 cuda:0\n70\n")
    assert "race: a read by add" in done.stderr


def test_a_fork_cannot_use_the_context_of_its_parent():
    done = launch("""
        import os, torch
        torch.ones(1, device="cuda")
        if os.fork():
            os.wait()
        else:
            torch.cuda.set_device(0)
    """)
    assert done.returncode == 0 and "Cannot re-initialize CUDA" in done.stderr


@on_ranks(1)
def test_streams_are_dealt_in_turn_from_a_pool_for_each_priority():
    normal, urgent = ([torch.cuda.Stream(priority=priority) for _ in range(33)] for priority in (0, -1))
    assert normal[0] == normal[32] and urgent[0] == urgent[32]
    assert len({*normal, *urgent, torch.cuda.default_stream()}) == 65


@on_ranks(1)
def test_torchs_scatter_copies_to_the_gpu_with_no_race():
    (copy,) = nn.parallel.scatter(torch.arange(4.0), [torch.cuda.current_device()])
    assert copy.is_cuda and (copy + 1).tolist() == [1, 2, 3, 4]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs a second GPU")
@pytest.mark.parametrize("sets_device", [True, False])
def test_a_thread_that_sets_no_device_makes_a_context_on_gpu_0(sets_device):
    def work():
        if sets_device:
            torch.cuda.set_device(1)
        with torch.cuda.stream(stream):
            assert torch.cuda.current_device() == 1

    torch.cuda.set_device(1)
    stream, thread = torch.cuda.Stream(), threading.Thread(target=work, name="worker")
    thread.start()
    thread.join()
    assert simulator.contexts() == ({1: "MainThread"} if sets_device else {1: "MainThread", 0: "worker"})


@on_ranks(1)
def test_a_recurrent_layer_moves_its_weights_into_one_buffer():
    layer = nn.LSTM(2, 3)
    before = [weight.clone() for weight in layer.parameters()]
    after = list(layer.to(device()).parameters())
    assert len({weight.untyped_storage().data_ptr() for weight in after}) == 1
    torch.testing.assert_close(after, before, check_device=False)


def test_the_command_of_the_page_runs():
    *options, _, code = first_command_of("simulator")[3:]
    assert launch(code, *options).stdout == "tensor([1., 1.], device='cuda:0')\n"
