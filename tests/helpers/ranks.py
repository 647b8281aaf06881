"""Runs a function on real ranks. They are forked, so torch is imported once for the whole suite."""

import contextlib
import datetime
import functools
import gc
import io
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import socket
import sys
import time
import traceback

import pytest
import torch
import torch.distributed as dist

import simulator
from anyshard.ranks import rendezvous, shared_gpu

TIMEOUT = float(os.environ.get("ANYSHARD_TEST_TIMEOUT", 120))
_OF_LAUNCHERS = ("RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "SLURM_", "OMPI_", "TORCHELASTIC_", "CUDA_VISIBLE_")
_FORK = multiprocessing.get_context("fork")


def on_gpu():
    return os.environ.get("ANYSHARD_TEST_DEVICE") == "cuda"


def device():
    """This rank's device, as `--device` chose it. Ranks share GPUs if there are too few."""
    return shared_gpu.gpu_of(dist.get_rank() if dist.is_initialized() else 0) if on_gpu() else torch.device("cpu")


def rank():
    return dist.get_rank()


def world():
    return dist.get_world_size()


def from_all(value):
    values = [None] * world()
    dist.all_gather_object(values, _packed(value))
    return [_unpacked(packed, device()) for packed in values]


def _packed(value):
    if not on_gpu():
        return pickle.dumps(value)
    torch.save(value, file := io.BytesIO(), pickle_protocol=pickle.DEFAULT_PROTOCOL)
    return file.getvalue()


def _unpacked(packed, where):
    """Tensors that were on any GPU arrive at `where`, so that no process touches a GPU that is not its own."""
    if not on_gpu():
        return pickle.loads(packed)
    places = {f"cuda:{index}": str(where) for index in range(torch.cuda.device_count())}
    return torch.load(io.BytesIO(packed), map_location=places, weights_only=False)


def _join(index, count, ports):
    timeout = datetime.timedelta(seconds=TIMEOUT)
    if index == 0:
        store = dist.TCPStore("127.0.0.1", 0, count, True, timeout, wait_for_workers=False)
        for _ in range(1, count):
            ports.put(store.port)
    else:
        store = dist.TCPStore("127.0.0.1", ports.get(), count, False, timeout)
    if on_gpu():
        shared_gpu.take_gpu(index, count)
        torch.backends.cudnn.allow_tf32 = False
    dist.init_process_group("nccl" if on_gpu() else "gloo", store=store, rank=index, world_size=count, timeout=timeout)


def _run_rank(function, join, index, count, ports, pipe):
    try:
        # With few cores, gloo's thread would spin on a lock whose holder it preempted.
        with contextlib.suppress(AttributeError, OSError):  # only Linux has it, and some sandboxes refuse it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with it ignored
        # A rank that is done here does not end, so the others get no sign of that.
        rendezvous.PATIENCE = min(rendezvous.PATIENCE, 2)
        join(index, count, ports)
        result = _packed(function())
        faults = simulator.faults()
        report = (False, "\n".join(["the simulated GPU saw faults:", *faults[:5]])) if faults else (True, result)
    except BaseException:
        report = (False, traceback.format_exc())
    sys.stdout.flush()
    pipe.send(report)
    time.sleep(TIMEOUT)  # the others may still need this rank's store; the parent ends us


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def run_on_ranks(count, function, *args, timeout=TIMEOUT, may_die=(), join=_join, **kwargs):
    """Each rank's result, with its tensors on the host. If one rank fails, dies or hangs, so does the test.

    A rank in `may_die` can call `die()`, and its result is then None.
    """
    gc.freeze()
    ports, processes, waiting, results = _FORK.SimpleQueue(), [], {}, {}
    try:
        for index in range(count):
            ours, theirs = _FORK.Pipe(duplex=False)
            arguments = (functools.partial(function, *args, **kwargs), join, index, count, ports, theirs)
            processes.append(_FORK.Process(target=_run_rank, args=arguments))
            processes[-1].start()
            theirs.close()
            waiting[ours] = index
        deadline = time.monotonic() + timeout
        while waiting:
            ready = multiprocessing.connection.wait(list(waiting), deadline - time.monotonic())
            if not ready:
                pytest.fail(f"ranks {sorted(waiting.values())} hung", pytrace=False)
            index = waiting.pop(ready[0])
            try:
                passed, payload = ready[0].recv()
            except EOFError:
                processes[index].join()
                if index in may_die and processes[index].exitcode == -signal.SIGKILL:
                    results[index] = None
                    continue
                passed, payload = False, f"died with status {processes[index].exitcode}"
            if not passed:
                pytest.fail(f"rank {index} of {count}: {payload}", pytrace=False)
            results[index] = _unpacked(payload, "cpu")
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [results[index] for index in range(count)]


def run_as_launched(variables, function):
    """Starts a process with each dict of variables, and with an address to meet at. It makes no group."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def set_variables(index, count, ports):
        for name in [name for name in os.environ if name.startswith(_OF_LAUNCHERS)]:
            del os.environ[name]
        given = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, **variables[index]}
        os.environ.update({name: str(value) for name, value in given.items() if value is not None})

    return run_on_ranks(len(variables), function, join=set_variables)


def _run_alone(function, pipe):
    try:
        function()
        faults = simulator.faults()
        pipe.send(("fail", "\n".join(faults)) if faults else None)
    except (pytest.skip.Exception, pytest.xfail.Exception) as outcome:
        pipe.send(("skip" if isinstance(outcome, pytest.skip.Exception) else "xfail", outcome.msg))
    except BaseException:
        pipe.send(("fail", traceback.format_exc()))


def run_in_fork(function, /, **kwargs):
    """Runs a test in a process of its own, which may start ranks, and gives this one the same outcome."""
    ours, theirs = _FORK.Pipe(duplex=False)
    process = _FORK.Process(target=_run_alone, args=(functools.partial(function, **kwargs), theirs))
    process.start()
    theirs.close()
    try:
        outcome = ours.recv()
    except EOFError:
        outcome = ("fail", "the test's process died")
    finally:
        process.kill()
        process.join()
    if outcome:
        getattr(pytest, outcome[0])(outcome[1])


def on_ranks(count=None):
    """Makes a test run on `count` ranks, or on as many as its `ranks` parameter says."""

    def decorate(test):
        @functools.wraps(test)
        def launch(**arguments):
            run_on_ranks(count or arguments["ranks"], functools.partial(test, **arguments))

        return pytest.mark.unforked(launch)

    return decorate
