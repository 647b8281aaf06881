"""`--to hf` of a model with an adapter gives a folder that computes the same, or fails."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from anyshard import ShardedModel
from dropin.support import tiny
from formats.samples import assert_same_tensors, cli
from ranks import run_on_ranks

TOKENS = torch.arange(1, 7)[None]
LAYERS = {"target_modules": ["q_proj"], "task_type": "CAUSAL_LM"}
METHODS = {
    "lora": lambda: peft.LoraConfig(r=2, **LAYERS),
    "dora": lambda: peft.LoraConfig(r=2, use_dora=True, modules_to_save=["norm"], **LAYERS),
    "embedding": lambda: peft.LoraConfig(r=2, target_modules=["embed_tokens"], task_type="CAUSAL_LM"),
    "tokens": lambda: peft.LoraConfig(r=2, trainable_token_indices=[1, 2], **LAYERS),
    "ia3": lambda: peft.IA3Config(feedforward_modules=[], **LAYERS),
    "loha": lambda: peft.LoHaConfig(r=2, **LAYERS),
    "lokr": lambda: peft.LoKrConfig(r=2, **LAYERS),
    "oft": lambda: peft.OFTConfig(r=2, oft_block_size=0, **LAYERS),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    "prefix": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


def trained(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) / 4)
    return model.eval()


def assert_computes_the_same(loaded, model):
    torch.testing.assert_close(loaded.eval()(input_ids=TOKENS).logits, model(input_ids=TOKENS).logits)


def refusal(source, *options):
    before = sorted(source.rglob("*"))
    message = cli("convert", source, source / "new" / "out", "--to", "hf", *options, status=2)
    assert sorted(source.rglob("*")) == before
    return message


@pytest.fixture
def as_model(monkeypatch):
    def option(build):
        monkeypatch.setattr("anyshard.cli.factory.find_function", lambda spec: build)
        return "--model", "net.py:build"

    return option


@pytest.mark.parametrize("method", METHODS)
def test_a_whole_model_gives_its_adapter(method, tmp_path, as_model):
    def build():
        return peft.get_peft_model(tiny("llama"), METHODS[method]())

    model = trained(build())
    model.get_base_model().config.save_pretrained(tmp_path / "run" / "huggingface")
    torch.save(model.state_dict(), tmp_path / "run" / "model_world_size_1_rank_0.pt")
    assert "adapter_config.json" in refusal(tmp_path / "run")
    cli("convert", tmp_path / "run", tmp_path / "built", "--to", "hf", *as_model(build))
    model.peft_config["default"].save_pretrained(tmp_path / "run" / "lora_adapter")
    cli("convert", tmp_path / "run", tmp_path / "found", "--to", "hf")
    expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    for name in ("built", "found"):
        found = load_file(tmp_path / name / "adapter_model.safetensors")
        found.pop("base_model.model.lm_head.token_adapter.trainable_tokens_delta", None)  # tied, so peft drops it
        assert_same_tensors(found, expected)
        assert_computes_the_same(peft.PeftModel.from_pretrained(tiny("llama"), tmp_path / name), model)


def test_an_adapter_within_the_model_and_a_layer_unfrozen_by_hand(tmp_path, as_model):
    def build():
        model = tiny("llama")
        model.add_adapter(METHODS["lora"](), adapter_name="style")
        model.model.norm.requires_grad_(True)
        return model

    model = trained(build())
    model.peft_config["style"].save_pretrained(tmp_path / "run")
    torch.save(model.state_dict(), tmp_path / "run" / "model.pt")
    assert "as --model" in refusal(tmp_path / "run")
    cli("convert", tmp_path / "run", tmp_path / "out", "--to", "hf", *as_model(build))
    assert_computes_the_same(peft.PeftModel.from_pretrained(tiny("llama"), tmp_path / "out"), model)


@pytest.mark.parametrize("growth", [1, 1000])  # other layers may be nearer to the first length
def test_resized_embeddings_go_with_the_adapter(growth, tmp_path):
    def resized(seed):
        base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        torch.manual_seed(seed)
        base.resize_token_embeddings(base.config.vocab_size + growth, mean_resizing=False)
        return base

    tiny("llama").save_pretrained(tmp_path / "base")
    model = trained(peft.get_peft_model(resized(0), METHODS["lora"]()))
    model.peft_config["default"].save_pretrained(tmp_path / "run")
    torch.save(model.state_dict(), tmp_path / "run" / "model.pt")
    cli("convert", tmp_path / "run", tmp_path / "out", "--to", "hf")
    assert_computes_the_same(peft.PeftModel.from_pretrained(resized(1), tmp_path / "out"), model)


def test_a_save_of_the_trained_weights_alone(tmp_path, as_model):
    def build():
        return peft.get_peft_model(tiny("llama"), METHODS["dora"]())

    model = trained(build())
    run_on_ranks(2, lambda: ShardedModel(model).save(tmp_path / "run", trained_only=True))
    assert "without its adapter_config.json" in refusal(tmp_path / "run")
    cli("convert", tmp_path / "run", tmp_path / "out", "--to", "hf", *as_model(build))
    assert_computes_the_same(peft.PeftModel.from_pretrained(tiny("llama"), tmp_path / "out"), model)


def test_a_merged_model_is_whole_though_the_adapters_config_is_left(tmp_path):
    model = trained(peft.get_peft_model(tiny("llama"), METHODS["lora"]()))
    model.peft_config["default"].save_pretrained(tmp_path / "run")
    merged = model.merge_and_unload()
    merged.save_pretrained(tmp_path / "run")
    cli("convert", tmp_path / "run", tmp_path / "out", "--to", "hf")
    assert_computes_the_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), merged)


def test_what_peft_would_not_load_is_refused(tmp_path, as_model):
    model = trained(peft.get_peft_model(tiny("llama"), METHODS["lora"]()))
    torch.save({f"net.{key}": value for key, value in model.state_dict().items()}, tmp_path / "model.pt")
    METHODS["ia3"]().save_pretrained(tmp_path)
    assert "the checkpoint has none" in refusal(tmp_path)
    model.peft_config["default"].save_pretrained(tmp_path)
    assert "Pass --select net" in refusal(tmp_path)
    wider = as_model(lambda: peft.get_peft_model(tiny("llama"), peft.LoraConfig(target_modules=["q_proj", "v_proj"])))
    assert "v_proj.lora_A" in refusal(tmp_path, "--select", "net", *wider)
    torch.save(tiny("llama").state_dict(), (plain := tmp_path / "plain.pt"))
    assert "would load without" in cli("convert", plain, tmp_path / "out", "--to", "hf", *wider, status=2)
    plain.unlink()
    cli("convert", tmp_path, tmp_path / "out", "--to", "hf", "--select", "net")
    assert_computes_the_same(peft.PeftModel.from_pretrained(tiny("llama"), tmp_path / "out"), model)


@pytest.mark.parametrize("config", [peft.FourierFTConfig(n_frequency=4, **LAYERS), peft.VeraConfig(r=2, **LAYERS)])
def test_other_methods_are_converted_only_from_pefts_own_file(config, tmp_path):
    model = trained(peft.get_peft_model(tiny("llama"), config))
    config.save_pretrained(tmp_path / "whole")
    torch.save(model.state_dict(), tmp_path / "whole" / "model.pt")
    assert "call its save_pretrained()" in refusal(tmp_path / "whole")
    model.save_pretrained(tmp_path / "own")
    cli("convert", tmp_path / "own", tmp_path / "out", "--to", "hf")
    assert_computes_the_same(peft.PeftModel.from_pretrained(tiny("llama"), tmp_path / "out"), model)
