"""Reads a pickle as data. Nothing that it names is imported or called: every object becomes a `Record`.

Python's own unpickler cannot be made that safe. A few damaged bytes make it take gigabytes or overflow the stack.
"""

from __future__ import annotations

import pickle
import struct
from typing import Any, Callable

MAX_BYTES = 1 << 30
_MAX_KEY_ITEMS = 256


class Record:
    """A class or function by its `name`; with `args`, the result of calling it."""

    __slots__ = ("args", "entries", "items", "name", "state")

    def __init__(self, name: str, args: tuple[Any, ...] | None = None) -> None:
        self.name, self.args = name, args
        self.state: Any = None
        #: What a subclass of list or of dict contains.
        self.items: list[Any] | None = None
        self.entries: dict[Any, Any] | None = None

    @property
    def kind(self) -> str:
        """The name without its module, which moves between releases."""
        return self.name.rpartition(".")[2]

    @property
    def fields(self) -> dict[str, Any]:
        return fields_of(self.state)


def fields_of(state: Any) -> dict[str, Any]:
    """An object's attributes. With slots, they are pickled as a pair of dicts."""
    if isinstance(state, Record):
        return state.entries or {}
    if isinstance(state, tuple) and len(state) == 2 and all(part is None or type(part) is dict for part in state):
        return {**(state[0] or {}), **(state[1] or {})}
    return state if isinstance(state, dict) else {}


def _codes(**by_name: Any) -> dict[int, Any]:
    return {getattr(pickle, name)[0]: value for name, value in by_name.items()}


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _python2_text(data: bytes) -> str:
    return data.decode("latin-1")


def _integer(data: bytes) -> int:
    if len(data) > 1024:
        raise ValueError("it has an integer of more than 1,024 bytes")
    return int.from_bytes(data, "little", signed=True)


_U1, _U2, _U4, _U8, _I4, _F8 = map(struct.Struct, ("B", "<H", "<I", "<Q", "<i", ">d"))
_NUMBERS = _codes(BININT1=_U1, BININT2=_U2, BININT=_I4, BINFLOAT=_F8)
_SIZED = _codes(
    **{"SHORT_BINUNICODE": (_U1, _text), "BINUNICODE": (_U4, _text), "BINUNICODE8": (_U8, _text)},
    **{"SHORT_BINBYTES": (_U1, bytes), "BINBYTES": (_U4, bytes), "BINBYTES8": (_U8, bytes), "BYTEARRAY8": (_U8, bytes)},
    **{"SHORT_BINSTRING": (_U1, _python2_text), "BINSTRING": (_U4, _python2_text)},
    **{"LONG1": (_U1, _integer), "LONG4": (_U4, _integer)},
)
_GETS, _PUTS = _codes(BINGET=_U1, LONG_BINGET=_U4), _codes(BINPUT=_U1, LONG_BINPUT=_U4)
_CONSTANTS = _codes(NONE=None, NEWTRUE=True, NEWFALSE=False, EMPTY_TUPLE=())
_EMPTY = _codes(EMPTY_DICT=dict, EMPTY_LIST=list, EMPTY_SET=set)
_SKIPPED = _codes(PROTO=1, FRAME=8)
_MEMOIZE, _MARK, _GLOBAL, _PERSISTENT, _STOP = _codes(MEMOIZE=0, MARK=0, GLOBAL=0, BINPERSID=0, STOP=0)


def _hashable(key: Any) -> Any:
    """Hashing a tuple recurses with no limit."""
    if type(key) is tuple:
        found = list(key)
        for item in found:
            if len(found) > _MAX_KEY_ITEMS:
                raise ValueError(f"it has a key of more than {_MAX_KEY_ITEMS} items")
            found.extend(item if type(item) is tuple else ())
    return key


def _call(operands: list[Any]) -> Record:
    function, args = operands[:2]
    # A nested class is pickled as getattr(outer, name).
    name = f"{function.args[0].name}.{function.args[1]:s}" if function.kind == "getattr" and function.args else None
    return Record(name or function.name, tuple(args))


def _set_state(target: Record, operands: list[Any]) -> None:
    target.state = operands[0]


def _set_items(target: Any, operands: list[Any]) -> None:
    if type(target) is Record:
        target.entries = target = target.entries or {}
    target.update(zip(map(_hashable, operands[::2]), operands[1::2]))


def _append(target: Any, operands: list[Any]) -> None:
    if type(target) is Record:
        target.items = target = target.items or []
    target.extend(operands)


# How many operands each takes from the stack. None: all since the last mark.
_MAKERS = _codes(
    **{"TUPLE1": (1, tuple), "TUPLE2": (2, tuple), "TUPLE3": (3, tuple), "TUPLE": (None, tuple)},
    **{"REDUCE": (2, _call), "NEWOBJ": (2, _call), "NEWOBJ_EX": (3, _call)},
    STACK_GLOBAL=(2, lambda names: Record(".".join(names))),
    FROZENSET=(None, lambda items: frozenset(map(_hashable, items))),
)
_CHANGERS = _codes(
    **{"SETITEM": (2, _set_items), "SETITEMS": (None, _set_items), "APPEND": (1, _append), "APPENDS": (None, _append)},
    BUILD=(1, _set_state),
    ADDITEMS=(None, lambda target, items: target.update(map(_hashable, items))),
)
_DROPS = _codes(POP=1, POP_MARK=None)


def unpickle(data: bytes, at: int = 0, persistent: Callable[[Any], Any] = tuple) -> tuple[Any, int]:
    """The value that starts at that position of `data`, and where it ends."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    end = min(len(data), at + MAX_BYTES)
    while at < end:
        code = data[at]
        at += 1
        if code == _MEMOIZE:
            memo[len(memo)] = stack[-1]
        elif code in _GETS:
            stack.append(memo[_GETS[code].unpack_from(data, at)[0]])
            at += _GETS[code].size
        elif code in _PUTS:
            memo[_PUTS[code].unpack_from(data, at)[0]] = stack[-1]
            at += _PUTS[code].size
        elif code in _NUMBERS:
            stack += _NUMBERS[code].unpack_from(data, at)
            at += _NUMBERS[code].size
        elif code in _MAKERS:
            count, make = _MAKERS[code]
            first = -count if count else marks.pop()
            stack[first:] = [make(stack[first:])]
        elif code == _MARK:
            marks.append(len(stack))
        elif code in _CHANGERS:
            count, change = _CHANGERS[code]
            first = -count if count else marks.pop()
            change(stack[first - 1], stack[first:])
            del stack[first:]
        elif code in _CONSTANTS:
            stack.append(_CONSTANTS[code])
        elif code in _EMPTY:
            stack.append(_EMPTY[code]())
        elif code in _SIZED:
            length, convert = _SIZED[code]
            start = at + length.size
            at = start + length.unpack_from(data, at)[0]
            stack.append(convert(data[start:at]) if at <= end else None)
        elif code == _PERSISTENT:
            stack[-1] = persistent(stack[-1])
        elif code == _GLOBAL:
            module, name, _ = data[at : at + 1024].split(b"\n", 2)
            stack.append(Record(f"{_text(module)}.{_text(name)}"))
            at += len(module) + len(name) + 2
        elif code in _SKIPPED:
            at += _SKIPPED[code]
        elif code in _DROPS:
            del stack[-1 if _DROPS[code] else marks.pop() :]
        elif code == _STOP:
            return stack.pop(), at
        else:
            raise ValueError(f"byte {at - 1:,} of its pickle is no instruction of protocols 2 to 5")
    raise ValueError("its pickle is cut short" if end == len(data) else f"its pickle is over {MAX_BYTES:,} bytes")
