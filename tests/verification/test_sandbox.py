"""No way of writing changes a file that was there before, and what a run makes is gone afterwards."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

from anyshard.verification.sandbox.client import Command, Sandbox
from anyshard.verification.sandbox.seccomp import is_supported

pytestmark = pytest.mark.skipif(not is_supported(), reason="it needs Linux")
IMPORTS = "import ctypes, fcntl, mmap, os, pathlib, shutil, socket, sqlite3, subprocess, tempfile, threading\n"
OLD = "runs/old"
REFUSED = {
    "open(OLD, 'w')": "overwrite",
    "open(OLD, 'a')": "append to",
    "os.open(OLD, os.O_RDONLY | os.O_TRUNC)": "overwrite",
    "mmap.mmap(os.open(OLD, os.O_RDWR), 0)[0] = 0": "write into",
    "sqlite3.connect(OLD).execute('create table t(a)')": "write into",
    "os.truncate(OLD, 0)": "overwrite",
    "ctypes.CDLL(None).creat(OLD.encode(), 0)": "overwrite",
    "os.remove(OLD)": "remove",
    "shutil.rmtree('runs')": "remove",
    "os.rename(OLD, 'new')": "move",
    "open('new', 'w'); os.replace('new', OLD)": "replace",
    "os.link(OLD, 'new'); open('new', 'w')": "make a hard link to",
    "os.symlink(OLD, 'new'); open('new', 'w')": "overwrite",
    "open('latest/../runs/old', 'w')": "overwrite",
    "os.chdir('latest'); open('old', 'w')": "overwrite",
    "os.open('old', os.O_WRONLY, dir_fd=os.open('runs', 0))": "write into",
    "open(f'/dev/fd/{os.open(OLD, 0)}', 'w')": "overwrite",
    "threading.Thread(target=open, args=(OLD, 'w')).start()": "overwrite",
    "subprocess.run(f'echo > {OLD}', shell=True, env={})": "overwrite",
    "subprocess.run(['sed', '-i', 's/a/b/', OLD])": "replace",
    "import numpy; numpy.memmap(OLD)[0] = 0": "write into",
    "import torch; torch.save({}, OLD)": "overwrite",
    "import numpy, safetensors.numpy as s; s.save_file({'a': numpy.ones(1)}, OLD)": ("overwrite", "replace"),
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "job/runs").mkdir(parents=True)
    (tmp_path / "job" / OLD).write_text("a month of training")
    (tmp_path / "job/latest").symlink_to("runs")
    (tmp_path / "job/cache.lock").touch()
    (tmp_path / "job/empty").mkdir()
    (tmp_path / "private").mkdir()
    return tmp_path / "job"


def state_of(folder):
    """The time of the last change to a file is that of any change, to its attributes too."""
    return {path: path.lstat().st_mode if path.is_dir() else path.lstat().st_ctime_ns for path in folder.rglob("*")}


def run(folder, code):
    before, log = state_of(folder), folder.parent / "private/log"
    command = Command([sys.executable, "-B", "-c", f"{IMPORTS}OLD = {OLD!r}\n{code}"], dict(os.environ), str(log))
    with Sandbox([command], folder, log.parent) as sandbox:
        while not sandbox.exits and not sandbox.refusal:
            sandbox.listen(1)
        written = {str(path.relative_to(folder)) for path in sandbox.end() if path.is_relative_to(folder)}
    assert state_of(folder) == before and (folder / OLD).read_text() == "a month of training"
    assert sandbox.refusal or sandbox.exits[0].status == 0, log.read_text()
    return sandbox, written


@pytest.mark.parametrize("code", REFUSED)
def test_a_change_to_an_earlier_file_stops_the_run(code, folder):
    verb, path = run(folder, code)[0].refusal
    assert verb in REFUSED[code] and Path(path) == folder / OLD


@pytest.mark.parametrize(
    ("code", "name"),
    [("os.rmdir('empty')", "empty"), ("os.remove('latest')", "latest"), ("os.rename('runs', 'new')", "runs")],
)
def test_earlier_folders_and_links_stay_too(code, name, folder):
    assert run(folder, code)[0].refusal[1] == str(folder / name)


def test_a_run_may_do_anything_with_its_own_files_and_they_go_afterwards(folder):
    code = """
os.makedirs('runs/draft/inner'); open('runs/draft/inner/a', 'w').write('1'); os.rename('runs/draft', 'runs/new')
open('runs/new/inner/a', 'a'); os.chmod('runs/new/inner/a', 0o400); os.link('runs/new/inner/a', 'b')
assert os.stat('b').st_mode & 0o777 == 0o400
os.symlink('runs', 'link'); shutil.copy2(OLD, 'copy'); os.replace('copy', 'b'); os.mkfifo('pipe')
socket.socket(socket.AF_UNIX).bind('socket'); tempfile.TemporaryFile(dir='.'); os.makedirs('runs', exist_ok=True)
os.makedirs('runs/x/y'); os.removedirs('runs/x/y'); open('/dev/null', 'w'); open('/dev/stdout', 'a')
"""
    sandbox, written = run(folder, code)
    assert not sandbox.refusal
    assert written == {"runs/new", "runs/new/inner", "runs/new/inner/a", "b", "link", "pipe", "socket"}


def test_a_run_can_be_ended_before_it_has_begun(folder):
    log = folder.parent / "private/log"
    with Sandbox([Command(["/bin/sleep", "600"], {}, str(log))], folder, log.parent) as sandbox:
        assert sandbox.end() == []


def test_clearing_up_follows_no_link_that_has_taken_a_folders_place(folder):
    code = "os.mkdir('new'); open('new/old', 'w'); shutil.rmtree('new'); os.symlink('runs', 'new')"
    assert run(folder, code)[1] == {"new"}


def test_attributes_and_locks_stop_nothing_and_change_nothing(folder):
    code = """
os.chmod(OLD, 0); os.fchmod(os.open(OLD, 0), 0); os.chmod('runs', 0); os.utime(OLD, (0, 0)); pathlib.Path(OLD).touch()
first, second = open('cache.lock', 'w'), open('cache.lock', 'w')
fcntl.flock(first, fcntl.LOCK_EX); first.write('pid'); first.flush()
try: fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
except BlockingIOError: os.remove('cache.lock'); os.remove('cache.lock')
else: raise SystemExit('it does not lock')
open('cache.lock', 'w').write('pid')
"""
    sandbox, _ = run(folder, code)
    assert (sandbox.refusal, sandbox.dropped) == (None, [str(folder / "cache.lock")])


def test_the_mark_that_openmp_has_left_for_a_reused_process_id_stops_nothing(folder):
    with tempfile.NamedTemporaryFile(dir="/dev/shm", prefix="__KMP_REGISTERED_LIB_", buffering=0) as mark:
        mark.write(b"stale")
        make = f"os.write(os.open({mark.name!r}, os.O_CREAT | os.O_EXCL | os.O_RDWR), b'new')"
        sandbox, _ = run(folder, f"{make}; os.remove({mark.name!r}); {make}")
        assert (sandbox.refusal, sandbox.dropped, Path(mark.name).read_text()) == (None, [], "stale")
