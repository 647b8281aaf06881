"""Holds an original's public names, arguments and defaults against a list of what its drop-in does with each.

A list maps names to entries. An argument's entry has the defaults that the known releases give it. A member's has its
arguments, as `name` or `name=default`. Names that the running release lacks are passed over.
"""

import dataclasses
import enum
import inspect
from typing import Any, NamedTuple

import pytest
from torch import nn

from anyshard import ShardingError

REQUIRED = inspect.Parameter.empty


class Entry(NamedTuple):
    verdict: str
    known: tuple
    #: For an argument, a value other than its default. For a member, a function that uses it on a model.
    tried: Any


def honoured(*known, tried=None):
    """Other tests compare what it does with the original."""
    return Entry("honoured", known, tried)


def tuning(*known, tried):
    """It cannot change a result."""
    return Entry("tuning", known, tried)


def refused(*known, tried):
    return Entry("refused", known, tried)


def _simple(default):
    if isinstance(default, enum.Enum):
        return default.name
    return type(default).__name__ if dataclasses.is_dataclass(default) else default


def defaults_of(function):
    """Of a function or a class, by argument. `*args` and `**kwargs` are left out."""
    parameters = inspect.signature(function.__init__ if isinstance(function, type) else function).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return {each.name: _simple(each.default) for each in named if each.name != "self"}


def members_of(cls):
    """The public methods and properties that it adds to `nn.Module`."""
    names = (name for name in dir(cls) if not name.startswith("_") and not hasattr(nn.Module, name))
    return {name: each for name in names if callable(each := getattr(cls, name)) or isinstance(each, property)}


def listed_arguments(original, entries):
    """The entries of those that it has."""
    defaults = defaults_of(original)
    for name, default in defaults.items():
        assert name in entries, f"{original.__name__} takes {name!r}: honour it, refuse it, or list it as tuning"
        assert default in entries[name].known, f"the default of {original.__name__}'s {name!r} is now {default!r}"
    return {name: entries[name] for name in defaults}


def listed_members(cls, entries):
    """The entries of those that it has."""
    members = members_of(cls)
    for name, member in members.items():
        assert name in entries, f"{cls.__name__} has {name!r}: honour it, refuse it, or list it as tuning"
        for argument, default in ({} if isinstance(member, property) else defaults_of(member)).items():
            spelled = argument if default is REQUIRED else f"{argument}={default}"
            assert spelled in " ".join(entries[name].known).split(), f"{cls.__name__}.{name} now takes {spelled}"
    return {name: entries[name] for name in members}


def tuned(entries):
    return {name: entry.tried for name, entry in entries.items() if entry.verdict == "tuning"}


def assert_refuses_arguments(entries, build):
    for name, entry in entries.items():
        if entry.verdict == "refused":
            with pytest.raises(ShardingError, match=name):
                build(**{name: entry.tried})


def use_members(entries, model):
    """Each is refused by name, or else works."""
    for name, entry in entries.items():
        assert hasattr(type(model), name) or hasattr(model, name), f"the drop-in lacks {name!r}"
        if entry.verdict == "refused":
            with pytest.raises(ShardingError, match=name):
                entry.tried(model)
        elif entry.tried is not None:
            entry.tried(model)


def assert_same_arguments(ours, original):
    """For a drop-in that has a signature of its own."""
    expected = list(defaults_of(original).items())
    assert list(defaults_of(ours).items())[: len(expected)] == expected, original.__name__


#: torch's DDP, whose arguments and members the OpenMMLab wrappers inherit.
DDP_ARGUMENTS = {
    "module": honoured(REQUIRED),
    **dict.fromkeys(("device_ids", "output_device", "process_group", "device_mesh"), honoured(None)),
    "dim": honoured(0),
    "broadcast_buffers": honoured(True, None),
    "forward_sync_buffers": honoured(None),
    **dict.fromkeys(("find_unused_parameters", "static_graph"), honoured(False)),
    "init_sync": tuning(True, tried=False),  # the caller vouches that the ranks start alike
    "bucket_cap_mb": tuning(25, None, tried=1),
    "bucket_cap_mb_list": tuning(None, tried=[1, 2]),
    **dict.fromkeys(("check_reduction", "gradient_as_bucket_view", "batched_grad_copy"), tuning(False, tried=True)),
    **dict.fromkeys(("skip_all_reduce_unused_params", "lazy_bucket_allocation"), tuning(False, tried=True)),
    **dict.fromkeys(("delay_all_reduce_named_params", "param_to_hook_all_reduce"), tuning(None, tried=[])),
    "mixed_precision": refused(None, tried=object()),
}
DDP_MEMBERS = {
    "no_sync": honoured(),
    "join": honoured("divide_by_initial_world_size=True enable=True throw_on_early_termination=False"),
    "join_hook": honoured(tried=lambda model: model.join_hook()),
    "join_device": honoured(tried=lambda model: model.join_device),
    "join_process_group": honoured(tried=lambda model: model.join_process_group),
    "broadcast_buffers": honoured(tried=lambda model: model.broadcast_buffers),
    "will_sync_module_buffers": honoured(tried=lambda model: model.will_sync_module_buffers()),
    "scatter": honoured("inputs kwargs device_ids"),
    "to_kwargs": honoured("inputs kwargs device_id"),
    "gather": honoured("outputs output_device"),
    "register_comm_hook": refused("state hook", tried=lambda model: model.register_comm_hook(None, print)),
    "require_manual_backward_finalization": tuning(
        tried=lambda model: setattr(model, "require_manual_backward_finalization", True)
    ),
    "should_finalize_after_backward": tuning(tried=lambda model: model.should_finalize_after_backward),
    "finalize_backward": tuning(tried=lambda model: model.finalize_backward()),
}


def in_place_of_ddp(*kept):
    """The lists for a wrapper that stands in for a subclass of DDP, and has only those of its members."""
    others = ("device_mesh", "delay_all_reduce_named_params", "param_to_hook_all_reduce")
    arguments = {**DDP_ARGUMENTS, **dict.fromkeys(others, refused(None, tried=["any"]))}
    members = {
        name: entry if name in kept else refused(*entry.known, tried=lambda model, name=name: getattr(model, name)())
        for name, entry in DDP_MEMBERS.items()
    }
    return arguments, members
