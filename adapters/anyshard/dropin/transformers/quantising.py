"""Quantised weights, made one at a time by transformers' own quantiser. Each keeps its scales and gives up its payload.

A rank makes a weight a second time if it needs a range of that payload.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib.util
from collections.abc import Iterator, Mapping
from typing import Any, Callable

import torch
from torch import nn

from anyshard.dropin.hollow import hollow
from anyshard.dropin.transformers.converted import Conversion
from anyshard.dropin.transformers.stored import by_model_name, find_conversions
from anyshard.errors import ShardingError, some_of
from anyshard.formats.contents import StateDict, StoredTensor
from anyshard.formats.dtypes import name_of
from anyshard.formats.memory import memory_of, plain
from anyshard.plan import packed
from anyshard.ranks.rollcall import RollCall
from anyshard.state import set_payload, whole_copy
from anyshard.tensors.expressions import checksum

_METHODS = ("bitsandbytes", "torchao")
#: Gives a model's weight of that name its quantised form.
_Recipe = Callable[[Any, str], None]


def find_quantiser(config: Any, asked: Any, device: torch.device) -> Any:
    """None if neither the checkpoint nor the caller has a quantization_config."""
    if asked is None and not getattr(config, "quantization_config", None):
        return None
    if importlib.util.find_spec("transformers.conversion_mapping") is None:
        raise ShardingError(
            "from_pretrained() needs transformers 5 for quantised weights. Or load the model with its own "
            "from_pretrained, and pass the result to ShardedModel."
        )
    from transformers.quantizers.auto import get_hf_quantizer

    saved = getattr(config, "quantization_config", None)
    method = saved.get("quant_method", _METHODS[0]) if isinstance(saved, dict) else getattr(asked, "quant_method", None)
    if (method := getattr(method, "value", method)) not in _METHODS:
        raise ShardingError(
            f"from_pretrained() loads weights of {' and '.join(_METHODS)}, and these are of {method}. Load the model "
            "with its own from_pretrained, and pass the result to ShardedModel."
        )
    return get_hf_quantizer(config, asked, {"": device}, True, {})[0]  # type: ignore[no-untyped-call]


class _Payload(StoredTensor):
    def __init__(self, name: str, first: torch.Tensor, make: Callable[[], torch.Tensor]) -> None:
        self.shape, self.dtype_name = tuple(first.shape), name_of(first.dtype)
        self.checksum, self._name, self._make = checksum(plain(first)), name, make

    def fill(self, target: memoryview, start: int) -> None:
        payload = plain(self._make())
        if checksum(payload) != self.checksum:
            raise _refuse_random(self._name)
        target[:] = memory_of(payload)[start : start + len(target)]


def require_same_payloads(roll_call: RollCall, call: str, checksums: Mapping[str, str | None]) -> None:
    firsts = roll_call.from_first(call, checksums)
    with roll_call.sharing_errors(call):
        if differing := [name for name, each in checksums.items() if firsts.get(name) != each]:
            raise _refuse_random(differing[0])


def _refuse_random(name: str) -> ShardingError:
    return ShardingError(
        f"Quantising {name!r} twice gave different results, so its ranges would not fit its scales. Quantise the model "
        "once, save it, and load that."
    )


class Quantising:
    def __init__(self, quantiser: Any, model: Any, stored: StateDict, dtype: torch.dtype, device: torch.device) -> None:
        """Replaces the layers of `model`, whose parameters are on the meta device."""
        self._quantiser, self._model, self._dtype, self._device = quantiser, model, dtype, device
        #: Weights are made a second time in this one.
        self._blank_model = copy.deepcopy(model)
        files = [str(file) for file in stored.files if not str(file).endswith(".json")]
        for each in self._blank_model, model:
            with _default_dtype(dtype), torch.device("meta"):
                quantiser.preprocess_model(model=each, dtype=dtype, device_map={"": device}, checkpoint_files=files)
        names = (name for name, _ in model.named_parameters(remove_duplicate=False))
        self._wanted_names = {name for name in names if quantiser.param_needs_quantization(model, name)}
        self.recipes: dict[str, _Recipe] = {}
        #: Of the payloads, for the ranks to compare.
        self.checksums: dict[str, str | None] = {}
        #: The checkpoint's other tensors, by their names in the model.
        self.rest = self._split_quantised(stored) if quantiser.pre_quantized else self._split_plain(stored)
        if tied := _tied_among(model, self.recipes):
            raise ShardingError(f"The model ties {some_of(tied)} to another weight. Leave those layers unquantised.")
        if missing := sorted(self._wanted_names - self.recipes.keys()):
            raise ShardingError(f"The checkpoint lacks {some_of(missing)}. Leave new layers unquantised.")

    def _split_plain(self, stored: StateDict) -> dict[str, StoredTensor]:
        rest = by_model_name(self._model, stored)
        for name in [name for name in rest if name in self._wanted_names]:
            self.recipes[name] = functools.partial(self._quantise, rest.pop(name))
        return rest

    def _split_quantised(self, stored: StateDict) -> dict[str, StoredTensor]:
        from transformers import conversion_mapping

        steps = conversion_mapping.get_model_conversion_mapping(self._model, hf_quantizer=self._quantiser)
        rest = StateDict(stored)
        for name, conversion in find_conversions(self._model, stored, steps)[0].items():
            if name in self._wanted_names:
                self.recipes[name] = functools.partial(self._deserialise, conversion)
                for source in conversion.sources:
                    del rest[source.key]
        return by_model_name(self._model, rest)

    def _quantise(self, source: StoredTensor, model: Any, name: str) -> None:
        _quantise(self._quantiser, model, name, source.whole().to(self._device, self._dtype))

    def _deserialise(self, conversion: Conversion, model: Any, name: str) -> None:
        _put(model, name, conversion.run(conversion.sources, lambda each: each.whole().to(self._device), model))

    @torch.no_grad()
    def quantise_all(self) -> dict[nn.Parameter, StoredTensor]:
        """Returns the source of each payload."""
        model, sources = self._model, dict[nn.Parameter, StoredTensor]()
        for name, recipe in self.recipes.items():
            recipe(model, name)
            weight, owner = model.get_parameter(name), model.get_submodule(name.rpartition(".")[0])
            for each in owner.parameters(recurse=False):  # as transformers leaves them
                each.requires_grad_(type(each) is nn.Parameter and each.is_floating_point())
            if packed.find_payload(weight) is None:
                continue
            payload = packed.stored_tensor(weight).data
            source = sources[weight] = _Payload(name, payload, functools.partial(self._again, name))
            self.checksums[name] = source.checksum
            set_payload(weight, [owner], hollow(payload.shape, payload.dtype, payload.device))
        model.hf_quantizer = self._quantiser
        self._quantiser.postprocess_model(model)
        return sources

    @torch.no_grad()
    def _again(self, name: str) -> torch.Tensor:
        path, _, last = name.rpartition(".")
        layer = self._blank_model.get_submodule(path)
        blank = {**vars(layer), "_parameters": dict(layer._parameters)}
        self.recipes[name](self._blank_model, name)
        payload = packed.stored_tensor(getattr(layer, last)).data
        layer.__dict__ = blank
        return payload


@torch.no_grad()
def quantise_blanks(model: Any) -> None:
    """For a plan, gives a model on the meta device the weights that its config names. Only their sizes are true."""
    cpu, made = torch.device("cpu"), dict[torch.Size, Any]()
    quantiser = find_quantiser(model.config, None, cpu)
    quantiser.pre_quantized = False
    with torch.device("meta"):
        quantiser.preprocess_model(model=model, dtype=torch.float32, device_map={"": cpu}, checkpoint_files=None)
    for name, blank in list(model.named_parameters()):
        if not quantiser.param_needs_quantization(model, name):
            continue
        if blank.shape not in made:
            is_transposed = (
                getattr(model.get_submodule(name.rpartition(".")[0]), "source_cls", nn.Linear) is not nn.Linear
            )
            _quantise(quantiser, model, name, torch.zeros(blank.shape[::-1] if is_transposed else blank.shape))
            made[blank.shape] = model.get_parameter(name)
        payload = packed.stored_tensor(made[blank.shape])
        _put(model, name, {name: whole_copy(made[blank.shape], hollow(payload.shape, payload.dtype, cpu))})


def _quantise(quantiser: Any, model: Any, name: str, value: torch.Tensor) -> None:
    options = {"full_layer_name": name, "model": model, "config": model.config, "missing_keys": set()}
    _put(model, name, quantiser.get_quantize_ops().convert({name: [value]}, **options))


def _tied_among(model: nn.Module, names: Mapping[str, object]) -> list[str]:
    first = {name for name, _ in model.named_parameters()}
    everywhere = list(model.named_parameters(remove_duplicate=False))
    tied = {each for name, each in everywhere if name not in first}
    return [name for name, each in everywhere if name in names and each in tied]


def _put(model: Any, name: str, results: Mapping[str, torch.Tensor]) -> None:
    """Some quantisers return the weight, and others set it."""
    if results.keys() - {name}:
        raise ShardingError(f"Quantising {name!r} would also change {some_of(results)}. Leave that layer unquantised.")
    for value in results.values():
        path, _, last = name.rpartition(".")
        weight = value if isinstance(value, nn.Parameter) else nn.Parameter(value, requires_grad=False)
        model.get_submodule(path)._parameters[last] = weight


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
