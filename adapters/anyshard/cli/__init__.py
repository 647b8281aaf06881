"""The `anyshard` command. Exit status: 0 fine, 1 a difference or finding, 2 bad input."""

from __future__ import annotations

import gc
import importlib
from typing import Any

import click

from anyshard import __version__
from anyshard.errors import ShardingError

#: Each is `command` in the module of that name. They load on use, so that --help does not wait for torch.
_COMMANDS = {
    "convert": "Turn any checkpoint into another, in one process.",
    "diff": "Show how two checkpoints differ.",
    "doctor": "Show what works in this environment, and why the rest does not.",
    "inspect": "Show what a checkpoint is and holds.",
    "plan": "Show a model's units and bytes per rank, with no ranks and no weights.",
    "run": "Run an unedited script with the drop-ins installed.",
    "scan": "Tell whether `anyshard run` would work on a code base, and rewrite it.",
    "verify": "Check that a script or a model gives the same numbers on each backend.",
}


class _BadInput(click.ClickException):
    exit_code = 2


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        # Nothing that torch makes on import is garbage. Searching it, then and at exit, takes most of a second.
        gc.disable()
        try:
            return importlib.import_module(f"{__name__}.{cmd_name}").command  # type: ignore[no-any-return]
        finally:
            gc.freeze()
            gc.enable()

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(sorted(_COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ShardingError as error:
            raise _BadInput(str(error)) from error


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="anyshard")
def main() -> None:
    """One sharded model for fairscale FSDP, torch FSDP1 and torch FSDP2."""
