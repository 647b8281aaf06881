"""`anyshard convert`."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path

import click
from rich.filesize import decimal

from anyshard.checkpoint import editing
from anyshard.checkpoint.export.formats import FORMATS, export, format_for
from anyshard.checkpoint.export.pretrained import add_config
from anyshard.cli.output import printable, progress_bar
from anyshard.cli.sources import as_path, hint_options, make_hints, print_notes, survey
from anyshard.config import ShardConfig
from anyshard.errors import ShardingError, some_of


@click.command("convert")
@click.argument("src", callback=as_path)
@click.argument("dst", callback=as_path)
@hint_options
@click.option("--select", metavar="CHILD", default="", help="Only that child's weights, under its own names.")
@click.option("--weights-only", is_flag=True, help="Leave out the optimizer state and the extra.")
@click.option("--dtype", metavar="DTYPE", help="Cast float weights and buffers to bf16, fp16, fp32 or fp64.")
@click.option("--to", type=click.Choice(list(FORMATS), case_sensitive=False), help="The format, if not as DST ends.")
def command(
    src: Path,
    dst: Path,
    model: str | None,
    units: tuple[str, ...],
    groups: str | None,
    select: str,
    weights_only: bool,
    dtype: str | None,
    to: str | None,
) -> None:
    """Turn any checkpoint into another, in one process.

    SRC is a checkpoint's folder or any one of its files. DST is a .safetensors file, a .pt file or a folder.
    """
    to, select = to or format_for(dst), select.strip().strip(".")
    try:
        new_dtype = ShardConfig(param_dtype=dtype).param_dtype
    except ShardingError:
        raise ShardingError(f"--dtype {dtype!r} is none of bf16, fp16, fp32 and fp64.") from None
    weights_only = weights_only or bool(select) or FORMATS[to].weights_only
    hints = make_hints(model, units, groups, weights_only=weights_only, select=select)
    contents = survey(src, hints)
    if problem := contents.weights_problem or contents.optimizer_problem:
        raise problem
    if weights_only:
        contents = dataclasses.replace(contents, optimizers={}, extras=[None])
    if select:
        contents = editing.selected(contents, select)
    if new_dtype is not None:
        contents = editing.cast(contents, new_dtype)
    if contents.omitted and to != "anyshard":
        contents.notes.append(f"The save left out the frozen {some_of(contents.omitted, 3)}. Load with strict=False.")
    child = hints.outline.modules.get(select) if hints.outline else None
    source = None if select else contents.files[0].parent
    finish = functools.partial(add_config, contents=contents, model=child, source=source, dtype=new_dtype)
    size = contents.weight_bytes(FORMATS[to].copies_ties) + contents.optimizer_bytes
    with progress_bar("Converting", size) as advance:
        export(editing.watched(contents, advance), dst, to, finish if to == "hf" else None)
    print_notes(contents.notes)
    optimizers = "with" if contents.optimizers else "no"
    summary = f"{len(contents.tensors):,} tensors, {optimizers} optimizer state, {decimal(size)}"
    click.echo(f"Wrote {printable(dst)} from {contents.format}: {summary}.", err=True)
