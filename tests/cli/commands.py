"""Runs a command in this process, which has torch imported already."""

import contextlib
import gc
import io
import json
from typing import NamedTuple

import pytest

from anyshard.cli import main


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def report(self):
        return json.loads(self.out)


def anyshard_command(*arguments):
    """Any exception but the exit comes through, so a traceback fails the test."""
    out, err = io.StringIO(), io.StringIO()
    gc.freeze()  # or forked ranks would search all of pytest's objects
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return Done(stop.value.code, out.getvalue(), err.getvalue())
