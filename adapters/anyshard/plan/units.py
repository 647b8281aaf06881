"""Picks the submodules whose weights are gathered and freed together."""

from __future__ import annotations

import collections
import dataclasses
import fnmatch
import inspect
import sys
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Callable

from torch import nn
from torch.nn.parameter import UninitializedParameter

from anyshard.config import ShardConfig, class_path
from anyshard.errors import ShardingError, did_you_mean, some_of
from anyshard.plan.ignored import is_owned
from anyshard.plan.outer import room_for

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)

# A default unit has at most this share of the model, unless it is small anyway, and never more than the last size.
_LARGEST_SHARE, _SMALL_BYTES, _MOST_BYTES = 1 / 3, 8 << 20, 4 << 30


@dataclasses.dataclass(frozen=True, eq=False)
class SomeModules:
    """A drop-in's value for `units`."""

    modules: Collection[nn.Module]
    #: Small neighbours among them share their collectives, as default units do.
    may_group: bool

    def __call__(self, module: nn.Module) -> bool:
        return module in self.modules


def has_forward(module: nn.Module) -> bool:
    """A module that is never called would never gather."""
    if "forward" in vars(module):
        return True
    inherited = [nn.Module.forward, *(container.forward for container in _CONTAINERS)]
    return type(module).forward not in inherited


def _shared(module: nn.Module, recurse: bool = True) -> Iterator[nn.Parameter]:
    """What a rank owns may differ from another's, and their plans must not."""
    return (each for each in module.parameters(recurse=recurse) if not is_owned(each))


def matching(option: str, pattern: str, names: Iterable[str]) -> list[str]:
    """The names that a glob matches. A star stands for part of one name, or for the leading parents."""
    known = list(names)
    # "blocks.*" means the blocks, not also everything within them.
    depth = None if pattern.startswith("*") else pattern.count(".")
    found = [n for n in known if depth in (None, n.count(".")) and (n == pattern or fnmatch.fnmatchcase(n, pattern))]
    found = found or [name for name in known if fnmatch.fnmatchcase(name, pattern)]
    if not found:
        hint = did_you_mean(pattern, known) or f" The model has {some_of(known)}."
        raise ShardingError(f"{option} has {pattern!r}, which matches nothing in the model.{hint}")
    return found


def bounds_units(root: nn.Module, config: ShardConfig) -> bool:
    """Whether their sizes are left to us. Exposed shards keep their ranges, for which users store optimizer state."""
    is_default = config.units is None and config.min_params is None
    return is_default and not config.exposes_shards and not hasattr(root, "get_fsdp_wrap_policy")


def choose_units(root: nn.Module, config: ShardConfig) -> set[nn.Module]:
    modules = {name: module for name, module in root.named_modules(remove_duplicate=False) if name}
    if isinstance(config.units, tuple):
        chosen = {module for pattern in config.units for module in _by_pattern(pattern, root, modules)}
    elif config.units is not None:
        chosen = _by_function(config.units, root, modules)
        if not any(map(has_forward, chosen)):
            raise ShardingError("The units function chose no submodule with a forward. For one unit, pass units=[].")
    elif config.min_params is not None:
        chosen = set(modules.values())
    else:
        chosen = _automatic(root, modules)
        if bounds_units(root, config):
            _split_large_units(root, chosen)
    chosen = set(filter(has_forward, chosen)) - {root}
    floor = config.min_params
    return chosen if floor is None else _by_size(root, lambda module, size: module in chosen and size >= floor)


def _by_pattern(pattern: str | type, root: nn.Module, modules: dict[str, nn.Module]) -> list[nn.Module]:
    label = pattern if isinstance(pattern, str) else class_path(pattern)
    kinds = {type(module) for module in modules.values()} | {type(root)}
    if isinstance(pattern, str):
        exported = _imported_class(pattern)
        wanted = {k for k in kinds for b in k.__mro__ if b is exported or pattern in (b.__name__, class_path(b))}
    else:
        wanted = {kind for kind in kinds if issubclass(kind, pattern)}
    found = [module for module in (root, *modules.values()) if type(module) in wanted]
    if not found:
        class_names = sorted({kind.__name__ for kind in kinds})
        if isinstance(pattern, type) or not any(fnmatch.fnmatchcase(name, pattern) for name in modules):
            hint = did_you_mean(label, [*class_names, *modules]) or did_you_mean(label.split(".")[-1], class_names)
            raise ShardingError(
                f"units has {label!r}, which matches no class or module name in the model."
                + (hint or f" Its classes are {some_of(class_names, 12)}.")
            )
        found = [modules[name] for name in matching("units", pattern, modules)]
    if not any(map(has_forward, found)):
        name = next((name for name, module in modules.items() if module is found[0]), "")
        raise ShardingError(
            f"units has {label!r}, which matches only containers without a forward. Those are never called, so they "
            f"cannot gather. Name what they contain, as in {(name + '.*').lstrip('.')!r}."
        )
    return found


def _imported_class(path: str) -> object:
    """Follows a public alias such as torch.nn.Linear. A class in the model is imported already."""
    module, _, name = path.rpartition(".")
    return getattr(sys.modules.get(module), name, None)


def _by_function(function: Any, root: nn.Module, modules: dict[str, nn.Module]) -> set[nn.Module]:
    if hasattr(function, "_run_policy"):  # FSDP1's policy classes
        chosen = function._run_policy(root, set(), {})
        if own := next(filter(None, chosen.values()), None):
            raise ShardingError(
                f"The wrap policy sets {some_of(own)} for single units, and options here hold for the whole model. "
                "Let it return True, and pass them as anyshard's options."
            )
        return set(chosen)
    function = getattr(function, "policy", function)  # those classes on torch 2.0
    parameters = inspect.signature(function).parameters
    if "recurse" in parameters or any(p.kind is p.VAR_POSITIONAL for p in parameters.values()):
        return _by_size(root, lambda m, size: function(m, False, size), lambda m, size: function(m, True, size))
    takes_name = sum(p.default is p.empty and p.kind is not p.VAR_KEYWORD for p in parameters.values()) == 2
    return {module for name, module in modules.items() if (function(name, module) if takes_name else function(module))}


def _by_size(
    root: nn.Module, accept: Callable[[nn.Module, int], bool], enter: Callable[[nn.Module, int], bool] | None = None
) -> set[nn.Module]:
    """Offers each module, children first, with the elements that no unit within it has taken."""
    chosen: set[nn.Module] = set()

    def left_over(module: nn.Module) -> int:
        if enter is not None:
            total = sum(map(room_for, _shared(module)))
            if not enter(module, total):
                return total
        size = sum(map(room_for, _shared(module, recurse=False))) + sum(map(left_over, module.children()))
        if module is not root and has_forward(module) and accept(module, size):
            chosen.add(module)
            return 0
        return size

    left_over(root)
    return chosen


def _declared_classes(root: nn.Module) -> set[str]:
    return {name for module in root.modules() for name in getattr(module, "_no_split_modules", None) or ()}


def size_limit(root: nn.Module) -> float:
    """The most bytes that a default unit should have."""
    return max(min(_LARGEST_SHARE * _bytes_of(_shared(root)), _MOST_BYTES), _SMALL_BYTES)


def _split_large_units(root: nn.Module, units: set[nn.Module]) -> None:
    """A unit that is too large hands each weight to the next module within it that contains all its uses."""
    limit, declared, paths = size_limit(root), _declared_classes(root), _paths_to_parameters(root)
    around = {
        parameter: [module for module in first if all(module in other for other in others)]
        for parameter, (first, *others) in paths.items()
    }
    while True:
        own: dict[nn.Module, list[nn.Parameter]] = collections.defaultdict(list)
        for parameter, modules in around.items():
            own[next((module for module in reversed(modules) if module in units), root)].append(parameter)
        new: set[nn.Module] = set()
        for unit, parameters in own.items():
            if type(unit).__name__ not in declared and _bytes_of(parameters) > limit:
                for parameter in parameters:
                    new.update(around[parameter][around[parameter].index(unit) + 1 :][:1])
        if not new:
            return
        units |= new


def _paths_to_parameters(root: nn.Module) -> dict[nn.Parameter, list[list[nn.Module]]]:
    """For each of a parameter's names, the root and then the modules with a forward that lead to it."""
    paths: dict[nn.Parameter, list[list[nn.Module]]] = collections.defaultdict(list)

    def visit(module: nn.Module, path: list[nn.Module]) -> None:
        for parameter in _shared(module, recurse=False):
            paths[parameter].append(path)
        for child in module.children():
            visit(child, [*path, child] if has_forward(child) else path)

    visit(root, [root])
    return paths


def users_of_ties(
    root: nn.Module, parameters: Collection[nn.Parameter], limit: float
) -> dict[nn.Parameter, list[nn.Module]]:
    """For the weights of a unit that is too large for its ties alone, as with twin towers: the innermost modules.

    Each of those can be a unit that gathers the weight by itself. One large tie, as of an embedding, stays as it is.
    """
    if _bytes_of(parameters) - max(_bytes_of([each]) for each in parameters) <= limit:
        return {}
    declared, paths, users = _declared_classes(root), _paths_to_parameters(root), {}
    for parameter in parameters:
        modules = [
            next((each for each in path if type(each).__name__ in declared), path[-1]) for path in paths[parameter]
        ]
        if len(set(modules)) > 1 and root not in modules:
            users[parameter] = modules
    return users


def _bytes_of(parameters: Iterable[nn.Parameter]) -> int:
    return sum(
        room_for(each) * each.element_size()
        for each in parameters
        if not issubclass(type(each), UninitializedParameter)
    )


def _automatic(root: nn.Module, modules: dict[str, nn.Module]) -> set[nn.Module]:
    declared = _declared_classes(root)
    chosen = {module for module in modules.values() if type(module).__name__ in declared}
    if not chosen and hasattr(root, "get_fsdp_wrap_policy"):
        policy = root.get_fsdp_wrap_policy()  # type: ignore[operator]
        return set() if policy is None else _by_function(policy, root, modules)
    return chosen | set(_repeated_blocks(root, chosen))


def _repeated_blocks(module: nn.Module, taken: set[nn.Module]) -> Iterator[nn.Module]:
    """The outermost siblings of one class in a container. What is within them may run conditionally."""
    children = [child for child in module.children() if next(_shared(child), None) is not None]
    counts = collections.Counter(map(type, children))
    is_container = isinstance(module, (nn.ModuleList, nn.Sequential))
    for child in children:
        if child in taken:
            continue
        within = list(_repeated_blocks(child, taken))
        is_stage = isinstance(child, nn.Sequential) and any(next(block.children(), None) for block in within)
        is_block = is_container and counts[type(child)] > 1 and has_forward(child) and not is_stage
        yield from [child] if is_block and taken.isdisjoint(child.modules()) else within
