"""Makes the plan. It changes nothing in the module but the marks on what a rank owns."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from anyshard.config import ShardConfig
from anyshard.errors import ShardingError, did_you_mean, some_of
from anyshard.plan import packed
from anyshard.plan.ignored import is_owned, managed_buffers, managed_parameters, mark_owned
from anyshard.plan.layout import BucketPlan, Plan, Slot, UnitPlan, item_size
from anyshard.plan.neighbours import group_neighbours
from anyshard.plan.outer import Outer, Partition, room_for, sliced_outer_of
from anyshard.plan.units import bounds_units, choose_units, has_forward, matching, size_limit, users_of_ties
from anyshard.versions.subclasses import class_of

# Fast GPU kernels want each weight to start at a multiple of this many bytes.
_ALIGNMENT = 16
#: A drop-in sets this attribute on modules whose own weights and buffers must not be cast.
KEEPS_PRECISION = "_anyshard_keeps_precision"
# Of the largest unit. So much may stay gathered to save collectives.
_SMALL_SHARE = 1 / 4
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_CASTABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclasses.dataclass
class _Found:
    names: list[str]
    #: The units that contain every place where the parameter is used, outermost first.
    units: list[nn.Module]
    in_batch_norm: bool


class _Kind(NamedTuple):
    dtype: torch.dtype
    compute_dtype: torch.dtype
    trainable: bool
    whole_because: str | None
    is_packed: bool
    #: The name of a weight with gather hooks, which shares its flat parameter with no other.
    hooked: str | None
    partition: Partition | None


_Members = dict[_Kind, list[nn.Parameter]]


def keeps_precision(module: nn.Module) -> bool:
    """Running statistics drift in low precision, and their kernels take such inputs with fp32 weights."""
    return isinstance(module, _NormBase) or KEEPS_PRECISION in vars(module)


def is_castable(dtype: torch.dtype) -> bool:
    return dtype in _CASTABLE


def cast_buffer_dtype(module: nn.Module, buffer: torch.Tensor, config: ShardConfig) -> torch.dtype:
    is_cast = is_castable(buffer.dtype) and not keeps_precision(module)
    return config.buffer_dtype if is_cast and config.buffer_dtype else buffer.dtype


def _check_layers(root: nn.Module) -> None:
    for name, module in root.named_modules():
        where = repr(name) if name else "This model"
        if isinstance(module, _EMBEDDINGS) and module.max_norm is not None:
            raise ShardingError(
                f"{where} has max_norm, with which each rank would rewrite the rows of its own batch. Drop it, and "
                "renormalise the looked-up vectors."
            )
        if isinstance(module, torch.jit.ScriptModule) and next(module.parameters(), None) is not None:
            raise ShardingError(f"{where} is TorchScript, which holds its own weights. Wrap the eager module.")


def make_plan(
    root: nn.Module,
    config: ShardConfig,
    backend: str,
    world_size: int,
    shard_size: int,
    notes: Sequence[str] = (),
    may_group: bool = True,
    partitions: Mapping[Outer, Partition] | None = None,
) -> Plan:
    note_owned(root, config)
    _check_layers(root)
    roots = _find_roots(root, config)
    units = choose_units(root, config) | roots
    found = _find_parameters(root, units)
    excluded = _find_excluded(root, config)
    find_methods(root, config)
    limit = size_limit(root) if bounds_units(root, config) else math.inf
    tied = _spread_ties(root, found, limit)
    members: dict[nn.Module, _Members] = collections.defaultdict(dict)
    members.update({module: {} for module in tied})
    for parameter, place in found.items():
        _check_parameter(parameter, place.names[0])
    opaque = {each: found.pop(each) for each in list(found) if _is_opaque(each)}
    for parameter, place in found.items():
        outer = sliced_outer_of(parameter)
        partition = partitions[outer] if partitions and outer else None
        kind = _kind_of(parameter, place, config, not excluded.isdisjoint(place.names), partition)
        members[place.units[-1]].setdefault(kind, []).append(parameter)
    _check_overlaps(found)
    groups: dict[nn.Module, list[nn.Module]] = {}
    has_moved = False
    # Exposed shards keep their ranges, since users store optimizer state for those.
    may_group = may_group and not config.exposes_shards and world_size > 1
    if may_group and getattr(config.units, "may_group", config.units is None) and config.min_params is None:
        sizes = {unit: _bytes_of(members[unit]) for unit in units - roots - tied if unit in members}
        if len(roots) == 1 and has_forward(root):
            has_moved = _move_small_uncut(members, root, [unit for unit in root.modules() if unit in sizes])
        for first, *others in group_neighbours(root, sizes, shard_size):
            groups.update({each: [first, *others] for each in (first, *others)})
            for other in others:
                for kind, parameters in members[other].items():
                    members[first].setdefault(kind, []).extend(parameters)
                members[other] = {}
    names = {module: name for name, module in root.named_modules()}
    planned = [
        UnitPlan(
            name,
            type(module).__name__,
            module in roots,
            tuple(
                _lay_out(kind, run, found, shard_size)
                for kind, parameters in members[module].items()
                for run in _runs_of(parameters, limit)
            ),
            tuple(names[each] for each in groups.get(module, ())),
            isinstance(module, _EMBEDDINGS) and module not in roots and module not in groups,
            has_moved and module is root,
        )
        for module, name in names.items()
        if module in roots or module in members
    ]
    notes = (*notes, *_notes_on(opaque))
    return Plan(backend, config.strategy, world_size, shard_size, tuple(planned), notes, scale_bytes=_scale_bytes(root))


def _move_small_uncut(members: Mapping[nn.Module, _Members], root: nn.Module, units: Sequence[nn.Module]) -> bool:
    """Beside cut weights, a unit's norms and biases would need collectives of their own. So the root takes them."""
    units = [unit for unit in units if any(kind.partition for kind in members[unit])]
    uncut = [(unit, kind) for unit in units for kind in members[unit] if not (kind.partition or kind.hooked)]
    size = sum(_size_of(each) for unit, kind in uncut for each in members[unit][kind])
    if not uncut or size > max(_bytes_of(members[unit]) for unit in units) * _SMALL_SHARE:
        return False
    for unit, kind in uncut:
        members[root].setdefault(kind, []).extend(members[unit].pop(kind))
    return True


def _is_opaque(parameter: nn.Parameter) -> bool:
    return packed.will_be_packed(parameter) and packed.find_payload(parameter) is None


def _notes_on(opaque: dict[nn.Parameter, _Found]) -> Iterator[str]:
    for kind in dict.fromkeys(map(type, opaque)):
        names = some_of([place.names[0] for each, place in opaque.items() if type(each) is kind])
        yield f"Each rank keeps {names} whole, since a {kind.__name__} does not show one dense tensor to shard."


def _scale_bytes(root: nn.Module) -> int:
    owners = (module for module in root.modules() if not all(map(is_owned, packed.packed_in(module).values())))
    return sum(packed.size_of(scale) for module in owners for scale in packed.scales_of(module).values())


def _size_of(parameter: nn.Parameter) -> int:
    stored = packed.stored_tensor(parameter)
    return room_for(stored) * stored.element_size()


def _spread_ties(root: nn.Module, found: dict[nn.Parameter, _Found], limit: float) -> set[nn.Module]:
    """Moves tied weights out of units that are too large, each to its first user. Returns all their users."""
    by_unit, tied = collections.defaultdict(list), set()
    for parameter, place in found.items():
        by_unit[place.units[-1]].append(parameter)
    for parameters in by_unit.values():
        for parameter, users in users_of_ties(root, parameters, limit).items():
            found[parameter].units = users[:1]
            tied.update(users)
    return tied


def _runs_of(parameters: list[nn.Parameter], limit: float) -> Iterator[list[nn.Parameter]]:
    """A reduction copies its flat parameter's gradients, so a unit that could not be split gets several of those."""
    sizes = [*map(_size_of, parameters)]
    if sum(sizes) - max(sizes) <= limit:
        yield parameters
        return
    run, filled = list[nn.Parameter](), 0
    for parameter, size in zip(parameters, sizes):
        if run and filled + size > limit / 2:
            yield run
            run, filled = [], 0
        run.append(parameter)
        filled += size
    yield run


def _bytes_of(members: _Members) -> int:
    return sum(_size_of(each) for parameters in members.values() for each in parameters)


def buffer_bytes(root: nn.Module, config: ShardConfig) -> int:
    sizes = {
        buffer: buffer.numel() * item_size(cast_buffer_dtype(module, buffer, config))
        for module in root.modules()
        for buffer in module.buffers(recurse=False)
    }
    return sum(sizes[buffer] for buffer in managed_buffers(root).values() if buffer in sizes)


def find_methods(root: nn.Module, config: ShardConfig) -> list[tuple[nn.Module, str]]:
    modules = dict(root.named_modules(remove_duplicate=False))
    methods = []
    for path in config.methods:
        pattern, _, method = path.rpartition(".")
        for name in matching("methods", pattern, modules) if pattern else [""]:
            owner = modules[name]
            if not callable(getattr(owner, method, None)) or isinstance(getattr(owner, method), nn.Module):
                hint = did_you_mean(method, dir(type(owner)))
                raise ShardingError(f"methods has {path!r}, but {type(owner).__name__} has no such method.{hint}")
            methods.append((owner, method))
    return methods


def _find_roots(root: nn.Module, config: ShardConfig) -> set[nn.Module]:
    modules = {name: module for name, module in root.named_modules(remove_duplicate=False) if name}
    roots = {root}
    for pattern in config.roots:
        called = [modules[name] for name in matching("roots", pattern, modules) if has_forward(modules[name])]
        if not called:
            raise ShardingError(f"roots has {pattern!r}, a container without a forward. Try {pattern + '.*'!r}.")
        roots.update(called)
    return roots


def _find_parameters(root: nn.Module, units: set[nn.Module]) -> dict[nn.Parameter, _Found]:
    found: dict[nn.Parameter, _Found] = {}
    managed = set(managed_parameters(root).values())

    def visit(module: nn.Module, prefix: str, within: list[nn.Module]) -> None:
        within = [*within, module] if module in units else within
        for name, parameter in module._parameters.items():
            if parameter is not None and parameter in managed:
                place = found.setdefault(parameter, _Found([], within, keeps_precision(module)))
                place.names.append(prefix + name)
                place.units = [unit for unit in place.units if unit in within]
        for name, child in module._modules.items():
            if child is not None:
                visit(child, f"{prefix}{name}.", within)

    visit(root, "", [])
    return found


def _named_by(option: str, patterns: Sequence[str], root: nn.Module, names: Sequence[str]) -> set[str]:
    """Those of `names` that the patterns match, or that lie in a module that they match."""
    modules = [name for name, _ in root.named_modules(remove_duplicate=False) if name]
    named = {name for pattern in patterns for name in matching(option, pattern, [*modules, *names])}
    return {
        name
        for name in names
        if any(".".join(name.split(".")[: depth + 1]) in named for depth in range(name.count(".") + 1))
    }


def _find_excluded(root: nn.Module, config: ShardConfig) -> set[str]:
    if not config.exclude:
        return set()
    parameters = [name for place in _find_parameters(root, {root}).values() for name in place.names]
    return _named_by("exclude", config.exclude, root, parameters)


def note_owned(root: nn.Module, config: ShardConfig) -> None:
    """One name of a tied tensor is enough for the option."""
    tensors = {
        f"{prefix}.{name}".lstrip("."): each
        for prefix, module in (root.named_modules(remove_duplicate=False) if config.ignore else ())
        for name, each in (*dict.items(module._parameters), *module._buffers.items())
        if each is not None
    }
    named = {tensors[name] for name in _named_by("ignore", config.ignore, root, list(tensors))}
    mark_owned(root, {name for name, each in tensors.items() if each in named})


def _check_parameter(parameter: nn.Parameter, name: str) -> None:
    if issubclass(type(parameter), nn.UninitializedParameter):  # old releases take any subclass for its instance
        raise ShardingError(f"{name!r} is lazy and has no shape yet. Run one forward before wrapping the model.")
    if parameter.layout != torch.strided or type(parameter) is torch.Tensor:
        raise ShardingError(
            f"{name!r} is a {type(parameter).__name__} with layout {parameter.layout}, and only dense parameters can "
            "be sharded. Make it one, or a buffer."
        )
    if class_of(parameter) is not nn.Parameter:
        packed.check_subclass(parameter, name)


def _check_overlaps(found: dict[nn.Parameter, _Found]) -> None:
    placed = sorted(
        (p for p in found if type(p) is nn.Parameter and not p.is_meta and p.numel()), key=torch.Tensor.data_ptr
    )
    for first, second in zip(placed, placed[1:]):
        reach = first.numel() * first.element_size() if first.is_contiguous() else 1
        if second.data_ptr() < first.data_ptr() + reach and (first.requires_grad or second.requires_grad):
            raise ShardingError(
                f"{found[first].names[0]!r} and {found[second].names[0]!r} are two parameters on the same memory, "
                "which sharding would part. Tie them as one parameter, as in `b.weight = a.weight`, or clone one."
            )


def _kind_of(
    parameter: nn.Parameter, place: _Found, config: ShardConfig, excluded: bool, partition: Partition | None
) -> _Kind:
    stored, is_packed = packed.stored_tensor(parameter), packed.will_be_packed(parameter)
    reasons = {
        "excluded": excluded,
        "by request": config.frozen == "replicate" and not parameter.requires_grad,
        "scalar": stored.ndim == 0,  # an empty piece could not keep its number of dimensions
        "complex": stored.is_complex(),
    }
    is_cast = is_castable(stored.dtype) and not place.in_batch_norm and not is_packed
    compute_dtype = config.param_dtype if is_cast and config.param_dtype else stored.dtype
    why = next((reason for reason, holds in reasons.items() if holds), None)
    hooked = place.names[0] if packed.has_gather_hooks(parameter) and why is None else None
    return _Kind(stored.dtype, compute_dtype, parameter.requires_grad, why, is_packed, hooked, partition)


def _lay_out(kind: _Kind, parameters: list[nn.Parameter], found: dict[nn.Parameter, _Found], ranks: int) -> BucketPlan:
    step = max(_ALIGNMENT // item_size(kind.compute_dtype), 1)
    slots, end = [], 0
    for parameter in parameters:
        stored, count = packed.stored_tensor(parameter), packed.count_of(parameter) if kind.is_packed else None
        outer, offset = sliced_outer_of(parameter), math.ceil(end / step) * step
        slots.append(Slot(tuple(found[parameter].names), stored.shape, offset, count, outer.slicing if outer else None))
        end = offset + room_for(stored)
    indices, ranks = kind.partition or ((), ranks)
    shard_size = 1 if kind.whole_because else ranks
    # Backends hold only floats, so other dtypes travel as the bytes of fp32 values.
    multiple = shard_size * (1 if is_castable(kind.dtype) else max(4 // item_size(kind.dtype), 1))
    has_hooks = kind.hooked is not None and shard_size > 1
    if has_hooks:
        multiple *= parameters[0].shape[1:].numel()
    length = math.ceil(max(end, 1) / multiple) * multiple
    return BucketPlan(
        tuple(slots),
        length,
        kind.dtype,
        kind.compute_dtype,
        kind.trainable,
        shard_size,
        kind.whole_because,
        has_hooks,
        indices,
    )
