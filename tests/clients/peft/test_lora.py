import peft
import pytest
import safetensors.torch
import torch

import under_ddp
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


@pytest.mark.parametrize(
    "options", [{"use_dora": True}, {"init_lora_weights": "olora"}, {"modules_to_save": ["norm"]}], ids=str
)
@on_ranks(2)
def test_adapters_that_start_from_the_stored_weights(options, tmp_path):
    def prepare(model):
        model = with_lora(model, **options)
        whole = [name for name, each in model.named_parameters() if not each.requires_grad and any(each.stride())]
        assert not whole or "olora" in options.values()  # which changes them
        return model

    ShardedModel(tiny("llama")).save_pretrained(tmp_path)
    model, plain = from_pretrained(tmp_path, prepare=prepare).train(), with_lora(tiny("llama"), **options).to(device())
    train_both(model, plain, text_loss)
    model.save_pretrained(tmp_path / "adapter")
    saved = safetensors.torch.load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert_close(saved, peft.get_peft_model_state_dict(plain))


@pytest.mark.parametrize("parameters", ["local", "global"])
@on_ranks(2)
def test_a_pissa_adapter_is_saved_as_plain_lora(parameters, tmp_path):
    module, plain = (with_lora(tiny("llama"), init_lora_weights="pissa") for _ in range(2))
    for each in module, plain:
        each.peft_config["default"].init_lora_weights = True  # as peft asks, so that loading does not decompose again
    plain.save_pretrained(initial := tmp_path / f"initial{rank()}")
    model = ShardedModel(module, parameters=parameters)
    train_both(model, plain.to(device()), text_loss)
    folders = tmp_path / "ours", tmp_path / f"plain{rank()}"
    for each, folder in zip((model, plain), folders):
        each.peft_config["default"].init_lora_weights = "pissa"
        each.save_pretrained(folder, path_initial_model_for_weight_conversion=str(initial))
    saved, expected = (safetensors.torch.load_file(folder / "adapter_model.safetensors") for folder in folders)
    assert_close(saved, expected)
    assert {min(tensor.shape) for tensor in saved.values()} == {6}  # twice the rank: trained minus initial
    assert_close(text_loss(model, 5, 0), text_loss(plain, 5, 0))


@pytest.mark.parametrize("parameters", ["local", "global"])
@on_ranks(2)
def test_adapters_that_come_after_wrapping_are_refused(parameters):
    model = ShardedModel(tiny("llama"), parameters=parameters)
    with pytest.raises(ShardingError, match="in from_pretrained's `prepare`"):
        with_lora(model)
    with pytest.raises(ShardingError, match="in from_pretrained's `prepare`"):
        peft.get_peft_model(model.module, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj"]), model.module)
    with pytest.raises(ShardingError, match="in from_pretrained's `prepare`"):
        text_loss(model, 0, rank())


@pytest.mark.parametrize("parameters", ["local", "global"])
@on_ranks(2)
def test_merging_keeps_the_precision_of_the_stored_weights(parameters, tmp_path):
    module, plain = (with_lora(tiny("llama"), init_lora_weights=False) for _ in range(2))
    model = ShardedModel(module, param_dtype="bf16", parameters=parameters)
    text_loss(model, 0, rank()).backward()
    for method in "merge_adapter", "unmerge_adapter":
        getattr(model, method)(), getattr(plain, method)()
        assert_close(under_ddp.plain(model.state_dict()), dict(plain.state_dict()), 1e-6)
    merged, expected = model.merge_and_unload(), plain.merge_and_unload()
    assert_close(text_loss(merged, 1, 0), text_loss(expected.to(device()), 1, 0), 2e-2)
    merged.save_pretrained(tmp_path)
    torch.distributed.barrier()
    assert_close(type(expected).from_pretrained(tmp_path).state_dict(), expected.state_dict(), 1e-6)
