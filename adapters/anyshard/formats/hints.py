"""What the caller knows, for formats whose files do not say it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Callable, Literal

if TYPE_CHECKING:
    from torch import nn

    from anyshard.formats.groups import Group

Shape = tuple[int, ...]

#: In place of groups: the user's word that each group listed its parameters in the model's order.
MODEL_ORDER: Literal["model-order"] = "model-order"


@dataclasses.dataclass(frozen=True)
class Hints:
    #: The plain model, or a function that gives it when needed. Its weights may be on the meta device.
    model: nn.Module | Callable[[], nn.Module] | None = None
    #: What the `units` option takes.
    units: Any = None
    #: For each optimizer that is wanted, the names in each of its groups.
    groups: Mapping[str, list[list[str]]] | Literal["model-order"] | None = None
    weights_only: bool = False
    #: The only child that is wanted. `model` may then be that child alone.
    select: str = ""
    #: This rank and their number, if all open it together and hear of each other's errors.
    turn: tuple[int, int] | None = None
    #: Those ranks, if they are not the whole job.
    group: Group | None = None

    @functools.cached_property
    def outline(self) -> Outline | None:
        if self.model is None:
            return None
        from torch import nn

        root = self.model if isinstance(self.model, nn.Module) else self.model()
        if self.select and self.select not in dict(root.named_modules(remove_duplicate=False)):
            for name in reversed(self.select.split(".")):
                root, child = nn.Module(), root
                root._modules[name] = child
            return Outline(root, self.select)
        return Outline(root, "")


def dotted(*names: str) -> str:
    return ".".join(filter(None, names))


def is_within(name: str, parent: str) -> bool:
    return not parent or name == parent or name.startswith(f"{parent}.")


class Outline:
    """A model's names and shapes, in its own order. It knows nothing outside the child `scope`."""

    def __init__(self, root: nn.Module, scope: str) -> None:
        self.root, self.scope = root, scope
        self.modules: dict[str, nn.Module] = dict(root.named_modules(remove_duplicate=False))
        self.parameters: dict[str, nn.Parameter] = dict(self._members("_parameters"))
        self.buffers = dict(self._members("_buffers"))
        self.transient = {
            dotted(path, name) for path, module in self.modules.items() for name in module._non_persistent_buffers_set
        }
        first: dict[int, str] = {}
        self.first_name = {name: first.setdefault(id(each), name) for name, each in self.parameters.items()}

    def _members(self, table: str) -> Iterator[tuple[str, Any]]:
        for path, module in self.modules.items():
            yield from ((dotted(path, name), each) for name, each in getattr(module, table).items() if each is not None)

    def shape(self, name: str) -> Shape:
        return tuple(self.parameters[name].shape)

    def shape_of(self, name: str) -> Shape | None:
        """Of a parameter or a buffer, if there is one of that name."""
        member = self.parameters.get(name, self.buffers.get(name))
        return None if member is None else tuple(member.shape)
