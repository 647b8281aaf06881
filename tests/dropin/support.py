"""What the drop-in tests share: real fairscale on this device, the legacy fixtures, and tiny transformers."""

import contextlib
import importlib.util
import json
from pathlib import Path

import safetensors.torch
import torch
import transformers
from transformers import (
    BartForConditionalGeneration,
    Dinov2Model,
    GPT2LMHeadModel,
    LlamaForCausalLM,
    T5ForConditionalGeneration,
)

from anyshard.versions import cpu
from parity import assert_close, generator_for
from ranks import device

LEGACY = Path(__file__).parents[1] / "data" / "legacy"
_spec = importlib.util.spec_from_file_location("legacy_model", LEGACY / "model.py")
legacy = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(legacy)

if importlib.util.find_spec("transformers.conversion_mapping"):
    # transformers 5 takes a second to build this table, which every forked rank would repeat.
    importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("legacy")


def real_fairscale():
    return cpu.for_stock_fairscale() if device().type == "cpu" else contextlib.nullcontext()


def about(fixture):
    return json.loads((LEGACY / fixture / "about.json").read_text())


def expected(fixture):
    return safetensors.torch.load_file(LEGACY / fixture / "expected.safetensors")


def assert_state_of(fixture, state):
    weights = {key[len("model/") :]: value for key, value in expected(fixture).items() if key.startswith("model/")}
    assert_close(dict(state), weights, 0)


def saved_optimizer(fixture, model):
    """The optimizer that the fixture's run built, less its settings, which must come from the files."""
    groups = [{"params": [model.get_parameter(n) for n in g["params"]]} for g in about(fixture)["param_groups"]]
    return torch.optim.AdamW(groups)


def legacy_loss(model, step):
    return legacy.loss(lambda tokens: model(tokens.to(device())).cpu(), step)


def assert_resumes(fixture, model, optimizer, after_step=lambda: None, tolerance=2e-6):
    """The second loss depends on the optimizer's state."""
    for step, recorded in list(enumerate(about(fixture)["twin_losses_steps_0_to_4"]))[3:]:
        loss = legacy_loss(model, step)
        assert abs(loss.item() - recorded) < tolerance, (step, loss.item(), recorded)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        after_step()


VOCABULARY = 23
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
#: Each has a class, a configuration, and the class of its blocks.
TINY = {
    "bart": (
        BartForConditionalGeneration,
        transformers.BartConfig(
            **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("layers", 2), ("ffn_dim", 17))},
            **{"encoder_attention_heads": 2, "decoder_attention_heads": 2, "d_model": 12, "dropout": 0.0},
            **{"max_position_embeddings": 16, "forced_eos_token_id": None, "init_std": 0.2, **_TOKENS},
        ),
        {"BartEncoderLayer", "BartDecoderLayer"},
    ),
    "gpt2": (
        GPT2LMHeadModel,
        transformers.GPT2Config(n_positions=16, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, **_SIZES, **_TOKENS),
        {"GPT2Block"},
    ),
    "t5": (
        T5ForConditionalGeneration,
        transformers.T5Config(
            d_model=12,
            d_kv=6,
            d_ff=17,
            num_layers=2,
            num_heads=2,
            dropout_rate=0.0,
            decoder_start_token_id=0,
            **_TOKENS,
        ),
        {"T5Block"},
    ),
    "llama": (
        LlamaForCausalLM,
        transformers.LlamaConfig(intermediate_size=17, tie_word_embeddings=True, **_SIZES, **_TOKENS),
        {"LlamaDecoderLayer"},
    ),
    "dinov2": (Dinov2Model, transformers.Dinov2Config(image_size=8, patch_size=4, **_SIZES), {"Dinov2Layer"}),
}


def tiny(name):
    cls, config, _ = TINY[name]
    torch.manual_seed(0)
    return cls(type(config).from_dict(config.to_dict()))


def text(step, index):
    return torch.randint(3, VOCABULARY, (2, 5), generator=generator_for(step, index)).to(device())


def text_loss(model, step, index):
    return model(input_ids=text(step, index), labels=text(step, index)).loss


def image_loss(model, step, index):
    images = torch.randn(2, 3, 8, 8, generator=generator_for(step, index)).to(device())
    masked = torch.tensor([[True, False, False, False]] * 2, device=device())
    return model(images, bool_masked_pos=masked).last_hidden_state.sigmoid().square().mean()
