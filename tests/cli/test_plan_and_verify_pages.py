"""The pages of `plan` and `verify` say what the commands do."""

import re
import shlex
from pathlib import Path

import pytest

from anyshard.cli import plan, verify
from cli.commands import anyshard_command
from ranks import run_in_fork
from test_docs import blocks_of

PROJECT = Path(__file__).parents[2]


def page(name):
    return (PROJECT / "docs" / f"{name}.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("module", [plan, verify])
def test_every_flag_is_in_the_reference(module):
    text = page(module.__name__.rpartition(".")[2])
    flags = [flag for parameter in module.command.params for flag in parameter.opts if flag.startswith("--")]
    assert flags and [flag for flag in flags if f"`{flag}" not in text] == []


def test_the_plan_page_has_todays_figures(monkeypatch):
    monkeypatch.chdir(PROJECT)
    command, shown = re.search(r"\$ anyshard (.*?)\n(.*?)```", page("plan"), re.DOTALL).groups()
    sizes = re.compile(r"[\d.,]+ [KMG]?i?B")
    printed = anyshard_command(*shlex.split(command)).out
    start, end = shown.split("\n...\n")
    assert sizes.findall(printed)[: len(sizes.findall(start))] == sizes.findall(start) != []
    assert printed.endswith(end)


def test_the_verify_pages_test_passes(monkeypatch):
    monkeypatch.chdir(PROJECT)
    exec(blocks_of("verify")[0], names := {})
    run_in_fork(names["test_sharding_changes_nothing"])
