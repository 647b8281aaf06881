"""`anyshard convert`."""

from __future__ import annotations

import dataclasses

import click
from rich.filesize import decimal

from anyshard.cli.output import printable, progress_bar
from anyshard.cli.sources import as_path, hint_options, make_hints, print_notes, survey
from anyshard.errors import ShardingError, some_of
from anyshard.formats import editing
from anyshard.formats.contents import Contents
from anyshard.formats.export.formats import FORMATS, export, format_for
from anyshard.formats.ordering import order_groups
from anyshard.formats.storage import Location


@click.command("convert")
@click.argument("src", callback=as_path)
@click.argument("dst", callback=as_path)
@hint_options
@click.option("--select", metavar="CHILD", default="", help="Only that child's weights, under its own names.")
@click.option("--weights-only", is_flag=True, help="Leave out the optimizer state and the extra.")
@click.option("--dtype", metavar="DTYPE", help="Cast float weights and buffers to bf16, fp16, fp32 or fp64.")
@click.option("--to", type=click.Choice(list(FORMATS), case_sensitive=False), help="The format, if not as DST ends.")
def command(
    src: Location,
    dst: Location,
    model: str | None,
    units: tuple[str, ...],
    groups: str | None,
    select: str,
    weights_only: bool,
    dtype: str | None,
    to: str | None,
) -> None:
    """Turn any checkpoint into another, in one process.

    SRC is a checkpoint's folder or any one of its files. DST is a .safetensors file, a .pt file or a folder. Either
    may be a URL, such as s3://bucket/run.
    """
    to, select = to or format_for(dst), select.strip().strip(".")
    new_dtype = None if dtype is None else _dtype_name(dtype)
    weights_only = weights_only or bool(select) or FORMATS[to].weights_only
    hints = make_hints(model, units, groups, weights_only=weights_only, select=select)
    contents = survey(src, hints)
    if problem := contents.weights_problem or contents.optimizer_problem:
        raise problem
    has_optimizer = contents.has_optimizer
    if weights_only:
        _note_the_rest(contents)
        contents = dataclasses.replace(contents, optimizers={}, extras=[None])
    if select:
        contents = editing.selected(contents, select)
    if new_dtype is not None:
        contents = editing.cast(contents, new_dtype)
    if contents.omitted and to not in ("anyshard", "hf"):
        contents.notes.append(f"The save left out the frozen {some_of(contents.omitted, 3)}. Load with strict=False.")
    doubt = order_groups(contents, hints)
    if doubt and (to == "pt" or not all(record.is_ordered for record in contents.optimizers.values())):
        contents.notes.append(
            f"{doubt} A plain optimizer's load_state_dict goes by the order. To set it, pass --groups."
        )
    options = {}
    if to == "hf":
        from anyshard.cli.hub_check import find_embedding, require_loadable  # it needs torch

        child = hints.outline.modules.get(select) if hints.outline else None
        options = {
            "model": child,
            "dtype_name": new_dtype,
            "require_loadable": require_loadable,
            "find_embedding": find_embedding,
        }
    size = contents.weight_bytes(FORMATS[to].copies_ties) + contents.optimizer_bytes
    with progress_bar("Converting", size) as advance:
        export(editing.watched(contents, advance), dst, to, **options)
    print_notes(contents.all_notes)
    optimizers = "with" if contents.optimizers else "without its" if has_optimizer else "no"
    summary = f"{len(contents.tensors):,} tensors, {optimizers} optimizer state, {decimal(size)}"
    click.echo(f"Wrote {printable(dst)} from {contents.format}: {summary}.", err=True)


def _dtype_name(text: str) -> str:
    from anyshard.config import ShardConfig  # only a cast needs torch

    try:
        return str(ShardConfig(param_dtype=text).param_dtype).removeprefix("torch.")
    except ShardingError:
        raise ShardingError(f"--dtype {text!r} is none of bf16, fp16, fp32 and fp64.") from None


def _note_the_rest(contents: Contents) -> None:
    first = contents.extras[0]
    extra = f"the extra ({some_of(first, 40)})" if isinstance(first, dict) else "the extra"
    if rest := ["the optimizer state"] * contents.has_optimizer + [extra] * contents.has_extra:
        contents.notes.append(f"Only weights are written. Left out: {' and '.join(rest)}.")
