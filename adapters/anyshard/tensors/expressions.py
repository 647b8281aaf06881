"""How a tensor's value follows from values that all ranks have agreed on.

A rank that reads a tensor alone cannot count on the others having computed their parts of it. It fetches what the
expression starts from, and replays the rest. Equal expressions have equal ids, by which ranks find what they share.
"""

from __future__ import annotations

import ctypes
import dataclasses
import hashlib
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Callable

import torch

_ROW = 4096


@dataclasses.dataclass(frozen=True, eq=False)
class Expression:
    id: Any
    depth = 0


@dataclasses.dataclass(frozen=True, eq=False)
class Agreed(Expression):
    """What the ranks held under the name `id` when they last met."""

    dtype: torch.dtype
    device: torch.device


@dataclasses.dataclass(frozen=True, eq=False)
class Literal(Expression):
    whole: torch.Tensor

    @classmethod
    def of(cls, whole: torch.Tensor) -> Literal:
        """It keeps `whole`, which nothing else may write to."""
        return cls(checksum(whole), whole)


@dataclasses.dataclass(frozen=True, eq=False)
class Step(Expression):
    """An elementwise function of expressions and scalars."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    in_place: bool
    depth: int = 1  # type: ignore[misc]

    @classmethod
    def of(cls, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], in_place: bool = False) -> Step:
        depth = max((value.depth for value in (*args, *kwargs.values()) if isinstance(value, Expression)), default=0)
        return cls(digest((name_of(function), spell(args), spell(kwargs))), function, args, kwargs, in_place, depth + 1)


#: That of a gradient that is None.
ABSENT = Expression("absent")


def name_of(function: Any) -> str:
    """For the getter of an attribute such as `shape`, that of the attribute."""
    name: str = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name


def digest(value: object) -> bytes:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).digest()


def checksum(tensor: torch.Tensor | None) -> str | None:
    """On a GPU the host waits for it."""
    if tensor is None:
        return None
    if not tensor.numel():
        return "empty"
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    memory = (ctypes.c_char * (flat.numel() * flat.element_size())).from_address(flat.data_ptr())
    return f"{flat.dtype} {flat.numel()} {zlib.crc32(memory)}"


def sums_of_bytes(tensor: torch.Tensor) -> list[torch.Tensor]:
    """A checksum that stays on the device: the sums of rows and of columns, as bytes. The tensor is contiguous."""
    flat, found = tensor.view(-1).view(torch.uint8), []
    rows, rest = flat.tensor_split([len(flat) // _ROW * _ROW])
    for block in rows.view(-1, _ROW).split(_ROW) if len(rows) else ():  # a sum takes a wider copy
        found += [block.sum(dim, dtype=torch.int32).view(torch.uint8) for dim in (0, 1)]
    return [*found, rest]


def spell(value: Any) -> Any:
    """The same on ranks that pass the same. The host waits for any tensor on a GPU."""
    if isinstance(value, Expression):
        return "expression", value.id
    if isinstance(value, torch.Tensor):
        return checksum(value)
    if isinstance(value, (list, tuple)):
        return [spell(item) for item in value]
    if isinstance(value, Mapping):
        return {key: spell(item) for key, item in value.items()}
    return value.type if isinstance(value, torch.device) else value


def sources_of(expression: object, seen: set[int]) -> Iterator[Agreed]:
    if not isinstance(expression, Expression) or id(expression) in seen:
        return
    seen.add(id(expression))
    if isinstance(expression, Agreed):
        yield expression
    elif isinstance(expression, Step):
        for operand in (*expression.args, *expression.kwargs.values()):
            yield from sources_of(operand, seen)


def replay(expression: Any, numel: int, known: dict[int, torch.Tensor]) -> Any:
    """The flat value. `known` has that of each source, by the object's `id`."""
    if not isinstance(expression, Expression):
        return expression
    if id(expression) not in known:
        if isinstance(expression, Literal):
            return expression.whole
        assert isinstance(expression, Step)
        args = [replay(value, numel, known) for value in expression.args]
        kwargs = {key: replay(value, numel, known) for key, value in expression.kwargs.items()}
        if expression.function is filled:
            args.insert(0, numel)
        if expression.in_place:
            args[0] = args[0].clone()
        result = expression.function(*args, **kwargs)
        known[id(expression)] = args[0] if expression.in_place else result
    return known[id(expression)]


def filled(numel: int, value: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty(numel, dtype=dtype, device=device).fill_(value)
