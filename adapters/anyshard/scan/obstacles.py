"""What makes it unsafe to point a code base at a drop-in.

Either all of fairscale's names move or none: the real `wrap` does nothing within the drop-in's `enable_wrap`, and the
reverse, and `isinstance` with the other class is false. None of that raises an error. torch's classes stay its own.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from anyshard.scan import sources
from anyshard.scan.catalog import DROP_IN_NAMES, LIBRARIES, symbol_at
from anyshard.scan.codebase import Codebase
from anyshard.scan.findings import USE, Finding
from anyshard.scan.sources import Source
from anyshard.scan.verdict import CHANGES

#: Libraries that call fairscale's `wrap`, or look for its wrapper, in the models that they are given.
_CLIENTS = {"torchscale", "fairseq", "metaseq", "vissl", "parlai", "allennlp", "tango", "pytorch_lightning"}
_HAS_MOVING_NAMES = re.compile(
    r"fairscale\.(nn(\.(data_parallel|wrap|checkpoint|misc)(\.\w*(parallel|wrap|wrapper|activations))?)?|optim\.grad_scaler)"
)
_IMPORTS_FAIRSCALE = re.compile(r"(from|import) +fairscale")
_TORCHS_STAR = re.compile(r"torch\.distributed\.(_composable\.)?fsdp(\.fully_sharded_data_parallel)?\.\*")
_NOT_FSDP = re.compile(r"fairscale\..*\b(OSS|ShardedDataParallel)")


class Obstacle(NamedTuple):
    file: str
    line: int | None
    reason: str


def find_obstacles(codebase: Codebase, findings: Sequence[Finding], backend: str) -> Iterator[Obstacle]:
    ours = [each for each in findings if each.backend == backend]
    for each in ours:
        if each.kind == "no-equivalent" or each.kind in CHANGES:
            yield Obstacle(each.file, each.line, CHANGES.get(each.kind, each.what))
    yield from _for_fairscale(codebase, ours) if backend == "fairscale" else _for_torch(codebase, ours)


def _for_torch(codebase: Codebase, ours: Sequence[Finding]) -> Iterator[Obstacle]:
    for each in ours:
        if each.kind == USE and each.what.startswith("_") and each.backend == "fsdp1":
            yield Obstacle(each.file, each.line, f"the drop-in has nothing for torch's private {each.what}")
    for source, outline in codebase.outlines.items():
        for statement in (each.statement for each in outline.imports if _TORCHS_STAR.fullmatch(each.path)):
            yield Obstacle(str(source.path), outline.line_of(statement), "a star import hides which names it takes")


def _for_fairscale(codebase: Codebase, ours: Sequence[Finding]) -> Iterator[Obstacle]:
    used = {each.what.partition(".")[0]: each for each in reversed(ours) if each.kind == USE}
    entered, wrapped = used.get("enable_wrap"), used.get("wrap") or used.get("auto_wrap")
    if (half := entered or wrapped) and not (entered and wrapped):
        missing = "wrap" if entered else "enable_wrap"
        yield Obstacle(half.file, half.line, f"the {missing} that goes with this {half.what} is in other code")
    for source in codebase.sources:
        if source.problem and (b"fairscale" in source.data or not source.data):
            yield Obstacle(str(source.path), None, "it was skipped, and may use fairscale")
        if source.path.parts[-2:] == ("fairscale", "__init__.py"):
            yield Obstacle(str(source.path), None, "this is a copy of fairscale itself")
    for source in codebase.outlines:
        yield from _in_imports(codebase, source, has_scaler="ShardedGradScaler" in used)
        yield from _in_code(codebase, source)
    yield from _in_neighbours(codebase)
    yield from _in_imports_of_clients(codebase)


def _in_imports(codebase: Codebase, source: Source, has_scaler: bool) -> Iterator[Obstacle]:
    outline = codebase.outlines[source]
    for each in outline.imports:
        symbol, reason = symbol_at(each.path), None
        if each.path.startswith("fairscale.") and each.path.endswith("*"):
            reason = "a star import hides which names it takes"
        elif symbol and symbol.backend == "fairscale" and symbol.name not in DROP_IN_NAMES:
            reason = f"the drop-in does not export {symbol.name}"
        elif has_scaler and _NOT_FSDP.fullmatch(each.path):
            reason = "ShardedGradScaler may be for this, and the drop-in's is for FullyShardedDataParallel"
        if reason:
            yield Obstacle(str(source.path), outline.line_of(each.statement), reason)


def _in_neighbours(codebase: Codebase) -> Iterator[Obstacle]:
    """For a scan of one file or subfolder, whose imports lead to the rest of the project."""
    scanned = {os.path.abspath(each.path) for each in codebase.sources}

    @functools.cache
    def uses_fairscale(home: Path) -> bool:
        found = (
            each for path in (home, home.with_suffix(".py")) if os.path.exists(path) for each in sources.find(path)
        )
        return any(str(each.path) not in scanned and _IMPORTS_FAIRSCALE.search(each.text) for each in found)

    for source, outline in codebase.outlines.items():
        folders = list(Path(os.path.abspath(source.path)).parents)
        # An absolute import starts from the script's folder, or from the one that holds its package.
        top = next((each for each in folders if not os.path.exists(each / "__init__.py")), folders[0])
        for each in outline.imports:
            level, name = len(each.path) - len(each.path.lstrip(".")), each.path.lstrip(".").partition(".")[0]
            start = folders[min(level, len(folders)) - 1] if level else top
            if name not in LIBRARIES and not codebase.locate(source, each.path) and uses_fairscale(start / name):
                reason = "what this imports uses fairscale too, and is not part of the scan"
                yield Obstacle(str(source.path), outline.line_of(each.statement), reason)


def _in_code(codebase: Codebase, source: Source) -> Iterator[Obstacle]:
    outline, file = codebase.outlines[source], str(source.path)
    for word, node in outline.words:
        symbol = symbol_at(word)
        if _HAS_MOVING_NAMES.fullmatch(word) or (symbol and symbol.backend == "fairscale"):
            yield Obstacle(file, outline.line_of(node), "fairscale is named in a string")
        elif re.search(r"\b(flat_param_\d|_fpw_module)", word):
            yield Obstacle(file, outline.line_of(node), "the drop-in has no flat parameters")
    for mention in outline.mentions:
        for target in codebase.targets(source, mention):
            symbol = target.symbol
            if symbol is None and _HAS_MOVING_NAMES.fullmatch(target.path):
                yield Obstacle(file, outline.line_of(mention.node), f"the module {target.path} is passed on as a whole")
            elif symbol and symbol.backend == "fairscale" and mention.is_assigned:
                yield Obstacle(file, outline.line_of(mention.node), "this patches fairscale")
            elif symbol and symbol.backend == "fairscale" and symbol.name not in DROP_IN_NAMES:
                is_imported = len(mention.chain) <= symbol.tail + 1  # and so reported at its import
                if not is_imported:
                    yield Obstacle(file, outline.line_of(mention.node), f"the drop-in does not export {symbol.name}")


def _in_imports_of_clients(codebase: Codebase) -> Iterator[Obstacle]:
    """A model's file may import such a library and mention nothing else of interest, so the text is searched."""
    imports = re.compile(rf"^[ \t]*(?:from|import) +({'|'.join(_CLIENTS)})\b", re.MULTILINE)
    waiting = _CLIENTS - {each.path.resolve().parent.name for each in codebase.sources if each.path.stem == "__init__"}
    for source in codebase.sources:
        for found in imports.finditer(source.text) if any(name in source.text for name in waiting) else ():
            if (client := found[1]) in waiting:
                waiting.remove(client)
                line = source.text.count("\n", 0, found.start()) + 1
                yield Obstacle(str(source.path), line, f"{client} would keep using the real fairscale")
