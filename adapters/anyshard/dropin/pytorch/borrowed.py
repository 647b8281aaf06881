"""Frozen modules that two models share, as a teacher and its student with adapters do.

Without `use_orig_params`, FSDP1 takes a wrap's parameters out of their modules, so a later wrap finds none there. Here
the later model gets a stand-in without parameters, and the first one gathers them.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from torch import nn

from anyshard.dropin.wraps import Wrap, maker_of, own_parameters
from anyshard.front import Front
from anyshard.patching import Function
from anyshard.state import STAND_IN, parameters_of, sharded_states_in

_OWN = ("_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")


class Borrowed(Front):
    """It passes for the module, and has its buffers and hooks. Only its parameters are not listed or saved."""

    def __init__(self, module: nn.Module, lenders: dict[nn.Module, Wrap]) -> None:
        super().__init__()
        own = {name: value for name, value in vars(self).items() if name in ("_parameters", *_OWN)}
        children = {name: None if each is None else Borrowed(each, lenders) for name, each in module._modules.items()}
        vars(self).clear()
        vars(self).update(own, _behind=module, _modules=children, _lender=lenders[module])

    state_dict, _load_from_state_dict, _apply = nn.Module.state_dict, nn.Module._load_from_state_dict, nn.Module._apply  # type: ignore[assignment]

    @property  # type: ignore[misc]
    def __class__(self) -> type[Any]:
        return type(self._behind)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._behind(*args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self._behind[key]  # type: ignore[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._behind)  # type: ignore[call-overload,no-any-return]

    def __len__(self) -> int:
        return len(self._behind)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def _belongs_behind(self, name: str, value: object) -> bool:
        return True


def borrow_from_other_models(root: nn.Module) -> None:
    """Before `root` is wrapped."""
    within, lenders = set(root.modules()), {}
    for maker in filter(None, map(maker_of, sharded_states_in(root))):
        if maker.KEY == STAND_IN and maker.holder not in within:
            wraps = (wrap for wrap in maker.family() if not vars(wrap.holder).get("_use_orig_params", True))
            lenders.update({module: wrap for wrap in wraps for module in wrap.members() if module is not wrap.holder})
    if lenders:
        _borrow(root, lenders)


def _borrow(parent: nn.Module, lenders: dict[nn.Module, Wrap]) -> None:
    if parent in lenders:  # its children are the lender's too
        return
    for name, child in parent._modules.items():
        if child is not None:
            parameters = parameters_of(child).values()
            is_lent = all(each in lenders for each in child.modules())
            if is_lent and parameters and not any(each.requires_grad for each in parameters):
                parent._modules[name] = Borrowed(child, lenders)
            else:
                _borrow(child, lenders)


def gather_lender_once(module: nn.Module, members: list[nn.Module]) -> None:
    """Each borrowed layer would gather all of its unit. If they are parts of one, the module's forward does that."""
    borrowed = [each for each in members if type(each) is Borrowed]
    whole = {each._lender for each in borrowed if each._behind is each._lender.module}
    lenders = {each._lender for each in borrowed if own_parameters(each._behind)} - whole
    if len(lenders) == 1:
        forward = functools.partial(_run_within, lenders.pop(), module.forward)
        vars(module)["forward"] = functools.update_wrapper(forward, module.forward, updated=())


def _run_within(lender: Wrap, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
    return lender.sharding().model._as_forward(lender.module, forward)(*args, **kwargs)
