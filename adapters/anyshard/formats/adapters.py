"""peft's adapters. Their files lack the frozen model, and their names lack the adapter's own."""

from __future__ import annotations

import re
from collections.abc import Collection

from anyshard.formats.hints import Hints, Outline

CONFIG = "adapter_config.json"
PREFIX = "base_model.model."
_MARK = re.compile(r"(?:^|\.)(?:(?:lora|ia3|hada|lokr|oft|boft|vera)_\w+|modules_to_save|trainable_tokens_delta)\b")
_NAME = re.compile(_MARK.pattern + r"(\.(?!weight$|bias$)[^.]+)?")
#: What prompt, prefix and p-tuning save, and the weight that a model without an encoder network has it in.
PROMPT = "prompt_embeddings"
_LIVE_PROMPT = re.compile(r"prompt_encoder\.[^.]+\.embedding\.weight")


def is_adapters(name: str) -> bool:
    return name == PROMPT or bool(_MARK.search(name) or _LIVE_PROMPT.fullmatch(name))


def is_adapter_alone(names: Collection[str]) -> bool:
    """peft saves the frozen layer under an adapter too if that is an embedding, which may have been resized."""
    if prompts := [name for name in names if saved_name(name) == PROMPT]:
        # Beside it there may be a task's head, and the factors of multitask tuning.
        rest = [name for name in names if name not in prompts and not name.startswith("prefix_task_")]
        is_saved = prompts == [PROMPT]
        return all(name.startswith("base_model.") and (is_saved or is_adapters(name)) for name in rest)
    layers = {name[: match.start()] for name in names if (match := _MARK.search(name)) and "modules_to" not in match[0]}
    return any(f"{layer}.base_layer.weight" not in names and f"{layer}.weight" not in names for layer in layers)


def saved_name(name: str) -> str:
    """As peft's `save_pretrained` has that parameter of the live model."""
    if _LIVE_PROMPT.fullmatch(name):
        return PROMPT
    name = _NAME.sub(lambda match: match[0].removesuffix(match[1] or ""), name)
    return name.replace(".modules_to_save.", ".").replace("lora_magnitude_vector.weight", "lora_magnitude_vector")


def names_in_model(names: Collection[str], hints: Hints) -> dict[str, str]:
    """The model's names for those that peft has shortened."""
    if not any(map(is_adapters, names)) or (outline := hints.outline) is None:
        return {}
    active = getattr(outline.root, "active_adapter", None)
    found: dict[str, list[str]] = {}
    for name in (*outline.parameters, *outline.buffers):
        # A model that got its adapter from transformers has no prefix, and saves one.
        for short in {saved_name(name), PREFIX + saved_name(name).removeprefix(PREFIX)}:
            found.setdefault(short, []).append(name)
    chosen = {short: [name for name in each if active in name.split(".")] or each for short, each in found.items()}
    is_short = [name for name in names if outline.shape_of(name) is None and len(chosen.get(name, ())) == 1]
    return {name: chosen[name][0] for name in is_short}


def frozen_and_absent(names: Collection[str], outline: Outline, is_adapter: bool) -> list[str]:
    """What a save of only the trained parameters lacks. That of an adapter lacks the buffers too."""
    present = {outline.first_name.get(name) for name in names}
    absent = [name for name, first in outline.first_name.items() if first not in present]
    frozen = [name for name in absent if not outline.parameters[name].requires_grad]
    if not is_adapter:
        return frozen
    # For inference, the adapter is frozen too. What the files lack of it is still missing.
    theirs = {match[1][1:] for name in names if (match := _NAME.search(name)) and match[1]}
    buffers = [name for name in outline.buffers if name not in names and name not in outline.transient]
    return [name for name in frozen if not is_adapters(name) or theirs.isdisjoint(name.split("."))] + buffers
