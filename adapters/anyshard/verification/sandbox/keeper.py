"""The process that starts a run's commands, guards the files, and clears up. It outlives a caller that is killed.

It reads one line of JSON, the order, and prints a line for each event. The next line that it reads ends the commands,
and the one after has it remove what they wrote. The end of its input does both.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import queue
import select
import shutil
import signal
import subprocess
import threading
from typing import Any

import psutil

from anyshard.verification.sandbox.guard import ChangeRefusedError, Guard
from anyshard.verification.sandbox.seccomp import CallListener, adopt_orphans


def _tell(event: str, *details: Any) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(1, json.dumps([event, *details]).encode() + b"\n")


def _start(order: dict[str, Any]) -> tuple[CallListener, dict[int, subprocess.Popen[bytes]]]:
    """From another thread, since the filter binds the thread that installs it. That one may then open nothing."""
    results: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def start() -> None:
        try:
            listener = CallListener()
            alike: dict[str, Any] = {"cwd": order["folder"], "stdin": nothing, "start_new_session": True}
            processes = [
                subprocess.Popen(each["arguments"], env=each["environment"], stdout=log, stderr=log, **alike)
                for each, log in zip(order["commands"], logs)
            ]
            results.put((listener, dict(enumerate(processes))))
        except Exception as error:
            results.put(error)

    with contextlib.ExitStack() as files:
        nothing = files.enter_context(open(os.devnull, "rb"))
        logs = [files.enter_context(open(each["log"], "ab")) for each in order["commands"]]
        threading.Thread(target=start).start()
        result = results.get()
    if isinstance(result, Exception):
        raise result
    return result  # type: ignore[no-any-return]


def _serve(guard: Guard, listener: CallListener, processes: dict[int, subprocess.Popen[bytes]]) -> None:
    """Until there is input."""
    poll = select.poll()
    poll.register(listener, select.POLLIN)
    poll.register(0, select.POLLIN)
    while 0 not in (events := dict(poll.poll(50))):
        if events.get(listener.fileno(), 0) & select.POLLIN:
            try:
                guard.serve_one()
            except ChangeRefusedError as refusal:
                _tell("refused", *refusal.args)
        elif events:  # all have ended
            poll.unregister(listener)
        for index, process in list(processes.items()):
            if process.poll() is not None:
                _tell("ended", index, process.pid, processes.pop(index).returncode)


def _end_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # the caller gets them too, and then ends our input
        signal.signal(number, lambda *_: None)
    lines = io.FileIO(0, closefd=False)  # a buffer could take in the next line too, and hide it from `poll`
    order = json.loads(lines.readline())
    try:
        adopt_orphans()
        listener, processes = _start(order)
    except OSError as error:
        _end_descendants()
        _tell("unguarded", str(error))
        return
    guard, is_awaited = Guard(listener, order["private"]), False
    try:
        _serve(guard, listener, processes)
        _end_descendants()
        if lines.readline():
            _tell("wrote", guard.written(), guard.dropped())
            is_awaited = bool(lines.readline())
    finally:
        _end_descendants()
        guard.remove_written()
        if not is_awaited:
            shutil.rmtree(order["private"], ignore_errors=True)


if __name__ == "__main__":
    main()
