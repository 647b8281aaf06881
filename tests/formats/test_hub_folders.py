"""`--to hf` writes a folder from which transformers loads every weight, or nothing."""

import json
import sys

import pytest
import torch
import transformers

from dropin.support import tiny
from formats.samples import assert_same_tensors, cli


def saved(folder, model, weights=None, **settings):
    model.config.save_pretrained(folder)
    config = {**json.loads((folder / "config.json").read_text()), "architectures": [type(model).__name__], **settings}
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(model.state_dict() if weights is None else weights, folder / "weights.pt")
    return folder


def refusal(source, *options):
    before = sorted(source.rglob("*"))
    message = cli("convert", source, source / "new" / "out", "--to", "hf", *options, status=2)
    assert sorted(source.rglob("*")) == before
    return message


def assert_opens(source, model, *options):
    notes = cli("convert", source, source / "out", "--to", "hf", *options)
    assert_same_tensors(type(model).from_pretrained(source / "out").state_dict(), model.state_dict())
    return notes


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "bart"])
def test_a_model_opens_whether_or_not_its_config_names_the_head(name, tmp_path):
    model = tiny(name)
    assert "no place" not in assert_opens(saved(tmp_path / "named", model), model)
    assert "no place" not in assert_opens(saved(tmp_path / "unnamed", model, architectures=None), model)


def test_experts_open_under_their_saved_names_and_their_live_ones(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 1, "num_local_experts": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=11, **sizes, **heads))
    model.save_pretrained(tmp_path / "saved")
    assert_opens(tmp_path / "saved", model)
    assert_opens(saved(tmp_path / "live", model), model)


def test_weights_that_do_not_fit_the_config_are_refused(tmp_path):
    model = tiny("llama")
    weights = {key: value.clone() for key, value in model.state_dict().items()}
    other_head = {**weights, "lm_head.weight": weights["lm_head.weight"] + 1}
    stray_bias = {**weights, "model.layers.0.self_attn.q_proj.bias": torch.ones(1)}
    for message, changed, settings in (
        ("without 'model.norm.weight'", {k: v for k, v in weights.items() if k != "model.norm.weight"}, {}),
        ("without the checkpoint's 'model.layers.1.", weights, {"num_hidden_layers": 1}),
        ("q_proj.bias', and compute something else", stray_bias, {}),
        ("'model.embed_tokens.weight' has shape", weights, {"vocab_size": 99}),
        ("ties 'lm_head.weight'", other_head, {"tie_word_embeddings": True}),
        ("cannot be checked", weights, {"quantization_config": {"quant_method": "gptq"}}),
        ("Building LlamaForCausalLM from config.json raised", weights, {"hidden_size": "wide"}),
        ("Pass --select net", {f"net.{key}": value for key, value in weights.items()}, {}),
    ):
        assert message in refusal(saved(tmp_path, model, changed, **settings))
    assert_opens(tmp_path, model, "--select", "net")


def test_a_second_head_is_named(tmp_path):
    model = tiny("llama")
    weights = {**model.state_dict(), "v_head.summary.weight": torch.ones(1, 2)}
    assert "no place for 'v_head.summary.weight'" in assert_opens(saved(tmp_path, model, weights), model)


def test_a_config_is_needed_and_may_be_saved_by_windows(tmp_path):
    model = tiny("llama")
    config = saved(tmp_path, model) / "config.json"
    text = config.read_text()
    config.write_text("[]")
    assert "config.json' is damaged" in refusal(tmp_path)
    config.unlink()
    assert "would not open without its config.json" in refusal(tmp_path)
    config.write_bytes(text.replace(",", ",\r\n").encode("utf-16"))
    assert_opens(tmp_path, model)


def test_the_code_beside_a_checkpoint_is_not_run(tmp_path, monkeypatch):
    model, code = tiny("llama"), {"AutoConfig": "modeling_mine.Config", "AutoModel": "modeling_mine.Model"}
    saved(tmp_path, model, auto_map=code, model_type="mine", architectures=["Model"])
    (tmp_path / "modeling_mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "Pass the model as --model" in refusal(tmp_path)
    assert_opens(saved(tmp_path, model, auto_map=code), model)
    assert not (tmp_path / "ran").exists()
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "transformers is not installed" in refusal(tmp_path)
