import peft
import pytest
import safetensors.torch
import torch

from anyshard import ShardedModel, ShardingError
from anyshard.dropin.transformers import from_pretrained
from dropin.support import text, text_loss, tiny
from parity import assert_close, train_both
from ranks import device, on_ranks, rank


def with_lora(model, **options):
    torch.manual_seed(1)
    config = {"task_type": "CAUSAL_LM", "r": 3, "target_modules": ["q_proj", "v_proj"], **options}
    return peft.get_peft_model(model, peft.LoraConfig(**config))


@on_ranks(3)
def test_lora_trains_generates_and_saves_the_whole_adapter(backend, tmp_path):
    ShardedModel(tiny("llama")).save_pretrained(tmp_path / "base")
    model = from_pretrained(tmp_path / "base", prepare=with_lora, backend=backend).train()
    plain = with_lora(tiny("llama")).to(device())
    assert [unit.class_name for unit in model.plan.units[1:]] == ["LlamaDecoderLayer"] * 2
    train_both(model, plain, text_loss)
    options = {"min_new_tokens": 2 + rank(), "max_new_tokens": 2 + rank(), "do_sample": False}
    assert torch.equal(*(each.eval().generate(input_ids=text(9, rank()), **options) for each in (model, plain)))
    model.save_pretrained(tmp_path / "adapter")
    saved = safetensors.torch.load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert_close(saved, peft.get_peft_model_state_dict(plain))
    reloaded = peft.PeftModel.from_pretrained(tiny("llama"), tmp_path / "adapter").to(device())
    assert_close(text_loss(reloaded, 5, 0), text_loss(plain, 5, 0))
    resharded = from_pretrained(
        tmp_path / "base", prepare=lambda m: peft.PeftModel.from_pretrained(m, tmp_path / "adapter")
    )
    assert_close(text_loss(resharded, 5, 0), text_loss(plain, 5, 0))


@on_ranks(2)
def test_frozen_adapters_and_modules_to_save_are_written_too(tmp_path):
    def make():
        return with_lora(tiny("llama"), modules_to_save=["norm", "o_proj"], init_lora_weights=False).requires_grad_(
            False
        )

    ShardedModel(make()).save_pretrained(tmp_path, save_embedding_layers=True)
    saved = safetensors.torch.load_file(tmp_path / "adapter_model.safetensors")
    assert_close(saved, peft.get_peft_model_state_dict(make(), save_embedding_layers=True), 0)


@on_ranks(2)
def test_an_adapter_that_starts_from_the_base_weights_is_refused(tmp_path):
    ShardedModel(tiny("llama")).save_pretrained(tmp_path)
    with pytest.raises(ShardingError, match=r"lora_magnitude_vector.* from stored weights"):
        from_pretrained(tmp_path, prepare=lambda model: with_lora(model, use_dora=True))
