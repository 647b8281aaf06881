import json

import pytest
import safetensors.torch
import torch
import transformers
from transformers import BartModel, GPT2ForSequenceClassification

from anyshard import ShardedModel, ShardingError
from anyshard.dropin.transformers import from_pretrained
from dropin.support import TINY, image_loss, text, text_loss, tiny
from parity import assert_close, assert_same_weights, seeded, train_both
from ranks import device, from_all, on_ranks, rank


def generate_both(model, plain):
    for beams in (1, 2):
        length = 2 + 2 * rank()
        options = {"min_new_tokens": length, "max_new_tokens": length, "num_beams": beams, "do_sample": False}
        ours, theirs = (each.eval().generate(text(9, rank()), **options) for each in (model, plain))
        assert torch.equal(ours, theirs)
        assert len(set(from_all(ours.shape))) == 2


def stored_names(folder):
    return safetensors.torch.load_file(folder / "model.safetensors").keys()


@pytest.mark.parametrize("name", TINY)
@on_ranks(2)
def test_load_train_generate_and_save(name, sharding_backend, tmp_path):
    (cls, _, blocks), loss = TINY[name], image_loss if name == "dinov2" else text_loss
    plain = tiny(name)
    if rank() == 0:
        plain.save_pretrained(tmp_path / "plain")
    torch.distributed.barrier()
    model = from_pretrained(tmp_path / "plain", backend=sharding_backend)
    assert (type(model.module), model.training) == (cls, False)
    assert {unit.class_name for unit in model.plan.units[1:]} >= blocks
    train_both(model.train(), plain.to(device()), loss, steps=[0])
    if name != "dinov2":
        generate_both(model, plain)
        train_both(model.train(), plain.train(), loss, steps=[1])
    model.save_pretrained(tmp_path / "tuned")
    assert stored_names(tmp_path / "tuned") == stored_names(tmp_path / "plain")
    assert_close(cls.from_pretrained(tmp_path / "tuned").state_dict(), plain.state_dict())


@on_ranks(2)
def test_a_model_that_computes_in_bf16_is_saved_in_fp32_and_in_parts(tmp_path):
    model = ShardedModel(tiny("llama"), param_dtype="bf16", buffer_dtype="bf16")
    model.save_pretrained(tmp_path, max_shard_size=2000)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config.get("dtype", config.get("torch_dtype")) == "float32"
    assert "lm_head.weight" not in json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert_same_weights(from_pretrained(tmp_path), tiny("llama"), 0)
    with pytest.raises(ShardingError, match="is a file"):
        model.save_pretrained(tmp_path / "config.json")


@on_ranks(2)
def test_no_rank_reads_or_holds_more_than_its_share(tmp_path, monkeypatch):
    from anyshard.formats.foreign.views import Storage

    ShardedModel(tiny("llama")).save_pretrained(tmp_path)
    read, fill = [], Storage.fill
    monkeypatch.setattr(
        Storage, "fill", lambda self, target, start: (read.append(len(target)), fill(self, target, start))
    )

    def check_hollow(model):
        assert all(set(parameter.stride()) == {0} for parameter in model.parameters())
        return model

    from_pretrained(tmp_path, prepare=check_hollow)
    whole = sum(4 * parameter.numel() for parameter in tiny("llama").parameters())
    assert sum(from_all(sum(read))) == whole
    assert sum(read) < 0.55 * whole


@on_ranks(2)
def test_prepare_may_compute_with_stored_weights_and_edit_them(tmp_path):
    def prepare(model):
        model.extra = torch.nn.Parameter(model.lm_head.weight.norm(dim=1))
        for row in [model.transformer.h[0].mlp.c_fc.weight.data[index] for index in (2, 3)]:
            row.mul_(3)
        return model.to("cpu")

    ShardedModel(tiny("gpt2")).save_pretrained(tmp_path)
    assert_same_weights(from_pretrained(tmp_path, prepare=prepare), prepare(tiny("gpt2")), 0)


@pytest.mark.skipif(not hasattr(transformers, "Qwen3MoeConfig"), reason="this transformers lacks the model")
@pytest.mark.parametrize("name", ["Mixtral", "Qwen3Moe"])
@on_ranks(3)
def test_a_mixture_of_experts_loads_trains_and_is_saved_under_the_same_names(name, tmp_path, monkeypatch):
    from anyshard.formats.foreign.views import Storage

    sizes = {"hidden_size": 16, "intermediate_size": 24, "moe_intermediate_size": 24, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 11}
    config = getattr(transformers, f"{name}Config")(vocab_size=23, **sizes, num_local_experts=11, num_experts=11)
    plain = seeded(lambda: transformers.AutoModelForCausalLM.from_config(config))
    if rank() == 0:
        plain.save_pretrained(tmp_path / "plain")
    torch.distributed.barrier()
    read, fill = [], Storage.fill
    monkeypatch.setattr(Storage, "fill", lambda self, to, start: (read.append(len(to)), fill(self, to, start)))
    model = from_pretrained(tmp_path / "plain")
    assert sum(read) < 0.5 * sum(4 * parameter.numel() for parameter in plain.parameters())
    train_both(model.train(), plain.to(device()), text_loss, steps=[0])
    model.save_pretrained(tmp_path / "tuned")
    assert stored_names(tmp_path / "tuned") == stored_names(tmp_path / "plain")
    assert_close(type(plain).from_pretrained(tmp_path / "tuned").state_dict(), plain.state_dict())


@on_ranks(2)
def test_heads_come_and_go_as_in_transformers(tmp_path):
    for name in ("gpt2", "bart"):
        ShardedModel(tiny(name)).save_pretrained(tmp_path / name)
    assert_same_weights(from_pretrained(tmp_path / "bart", transformers.AutoModel), tiny("bart").model, 0)
    ShardedModel(tiny("bart").model).save_pretrained(tmp_path / "bare")
    assert type(from_pretrained(tmp_path / "bare").module) is BartModel
    assert_same_weights(from_pretrained(tmp_path / "bare", TINY["bart"][0]), tiny("bart"), 0)
    with pytest.warns(UserWarning, match=r"'score\.weight', so these are newly initialised"):
        model = from_pretrained(tmp_path / "gpt2", GPT2ForSequenceClassification, num_labels=5, torch_dtype="bf16")
    state = model.state_dict()
    assert state["score.weight"].shape == (5, 12)
    assert 0.01 < state["score.weight"].float().std() < 0.03
    assert_close(state["transformer.wte.weight"], tiny("gpt2").transformer.wte.weight.bfloat16(), 0)


@on_ranks(2)
def test_from_pretrained_says_what_is_wrong(tmp_path):
    ShardedModel(tiny("gpt2")).save_pretrained(tmp_path)

    def copy_weights(model):
        with torch._C.DisableTorchFunction():
            model.extra = torch.nn.Parameter(model.lm_head.weight.clone())
        return model

    for options, message in (
        ({"bakend": "fsdp1"}, "Did you mean 'backend'"),
        ({"vocab_size": 50}, r"wte\.weight' has shape \(23, 12\)"),
        ({"prepare": copy_weights}, "'extra' from a stored weight's memory"),
    ):
        with pytest.raises(ShardingError, match=message):
            from_pretrained(tmp_path, **options)
    untied = tiny("gpt2")
    untied.config.tie_word_embeddings, untied.lm_head.weight = False, torch.nn.Parameter(untied.lm_head.weight + 1)
    ShardedModel(untied).save_pretrained(tmp_path / "untied")
    with pytest.raises(ShardingError, match="tie_word_embeddings=False"):
        from_pretrained(tmp_path / "untied", tie_word_embeddings=True)
    if rank() == 0:
        (tmp_path / "model.safetensors").unlink()
    torch.distributed.barrier()
    with pytest.raises(ShardingError, match=r"none of model\.safetensors"):
        from_pretrained(tmp_path)


class Hooked(transformers.GPT2Model):
    def __init__(self, config):
        super().__init__(config)
        self.wpe._register_load_state_dict_pre_hook(self.double)
        self.wte.register_load_state_dict_post_hook(lambda module, keys: setattr(module, "top", module.weight.max()))
        self.wte.top = torch.zeros(())
        self.norm = torch.nn.BatchNorm1d(3)
        if hasattr(torch.nn.utils.parametrizations, "weight_norm"):
            self.conv = torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv1d(2, 3, 1))

    @staticmethod
    def double(state, prefix, *rest):
        state[prefix + "weight"] = 2 * state[prefix + "weight"]


@on_ranks(2)
def test_load_hooks_and_old_keys_are_treated_as_by_transformers(kind, tmp_path):
    if rank() == 0:
        plain = seeded(lambda: Hooked(tiny("gpt2").config))
        plain.config.save_pretrained(tmp_path)
        state = {
            key.replace("parametrizations.weight.original0", "weight_g"): v for key, v in plain.state_dict().items()
        }
        state = {key.replace("parametrizations.weight.original1", "weight_v"): v for key, v in state.items()}
        del state["norm.num_batches_tracked"]
        safetensors.torch.save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    torch.distributed.barrier()
    model, plain = from_pretrained(tmp_path, Hooked, parameters=kind), Hooked.from_pretrained(tmp_path)
    ours, theirs = (dict(each.state_dict(), top=each.wte.top) for each in (model, plain))
    for key in theirs.keys() - {"norm.num_batches_tracked"}:  # which transformers may leave without a value
        assert_close(ours[key].cpu(), theirs[key], name=key)

    class Overriding(Hooked):
        def load_state_dict(self, state):
            return super().load_state_dict(state, strict=False)

    with pytest.raises(ShardingError, match="Overriding overrides load_state_dict"):
        from_pretrained(tmp_path, Overriding)
