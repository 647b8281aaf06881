"""What accelerate, the Trainer and peft really write, and our outputs in their loaders."""

import copy
import json
import types

import accelerate.utils
import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from anyshard import ShardedModel
from anyshard.formats.detect import Hints, open_checkpoint
from formats.samples import Sample, assert_same_tensors, cli, flat_tensors, report
from ranks import rank, run_on_ranks, world

TOKENS = torch.arange(12).view(2, 6)


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 11, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=19, **sizes))


def lora():
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "up_proj"], modules_to_save=["lm_head"], use_dora=True)
    return peft.get_peft_model(llama(), config)


def adamw(model):
    return torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.1)


def state_of(model, optimizer):
    state = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        state |= {f"optim/{name}/{key}": value for key, value in optimizer.state.get(parameter, {}).items()}
    return state


def resume(build, folder, out, make_optimizer=adamw):
    model = ShardedModel(build())
    optimizer = make_optimizer(model)
    extra = model.load(folder, optimizer=optimizer)
    model.save(out, optimizer=optimizer)
    return extra


def save_sharded(folder, build, version, kind, use_dcp):
    """accelerate shards no model on the CPU, so this does, and has it save that. Returns an unsharded twin's state."""
    twin = build()
    model = copy.deepcopy(twin)
    if version == 1:
        model = FullyShardedDataParallel(model, use_orig_params=True, device_id=torch.device("cpu"))
    else:
        fully_shard(model)
    optimizers = [adamw(each) for each in (model, twin)]
    for each, optimizer in zip((model, twin), optimizers):
        each(input_ids=TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
    accelerate.PartialState(cpu=True)
    plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=version, state_dict_type=kind)
    for config in filter(None, (plugin.state_dict_config, plugin.optim_state_dict_config)):
        config.offload_to_cpu = False
    # With more than one process, accelerate offloads a full state dict, and FSDP1 cannot do that from the CPU.
    ranks = types.SimpleNamespace(process_index=rank(), num_processes=1 if version == 1 else world())
    accelerate.utils.save_fsdp_model(plugin, ranks, model, folder, adapter_only=True, use_dcp=use_dcp)
    accelerate.utils.save_fsdp_optimizer(plugin, ranks, optimizers[0], model, folder, use_dcp=use_dcp)
    return state_of(twin, optimizers[1])


@pytest.mark.parametrize(("build", "version"), [(llama, 1), (llama, 2), (lora, 1), (lora, 2)])
@pytest.mark.parametrize(
    ("kind", "use_dcp"), [("FULL_STATE_DICT", True), ("SHARDED_STATE_DICT", True), ("SHARDED_STATE_DICT", False)]
)
def test_each_of_accelerates_layouts_resumes(tmp_path, build, version, kind, use_dcp):
    expected = run_on_ranks(2, save_sharded, tmp_path / "run", build, version, kind, use_dcp)[0]
    cli("convert", tmp_path / "run", tmp_path / "converted")
    for source in ("run", "converted"):
        run_on_ranks(3, resume, build, tmp_path / source, tmp_path / "ours")
        torch.testing.assert_close(flat_tensors(open_checkpoint(tmp_path / "ours", Hints())), expected)


@pytest.mark.parametrize("use_dcp", [True, False])
def test_accelerates_local_layout_resumes(tmp_path, use_dcp):
    expected = run_on_ranks(2, save_sharded, tmp_path / "run", llama, 1, "LOCAL_STATE_DICT", use_dcp)[0]
    run_on_ranks(3, resume, llama, tmp_path / "run", tmp_path / "ours")
    torch.testing.assert_close(flat_tensors(open_checkpoint(tmp_path / "ours", Hints())), expected)


def train(build, folder):
    settings = {"max_steps": 2, "save_steps": 2, "use_cpu": True, "report_to": [], "optim": "adamw_torch"}
    arguments = transformers.TrainingArguments(folder, learning_rate=0.1, disable_tqdm=True, **settings)
    model = build()
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    optimizer = adamw(model)
    transformers.Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None)).train()
    return model, state_of(model, optimizer)


@pytest.mark.parametrize("build", [llama, lora])
def test_a_trainers_folder_resumes(tmp_path, build):
    _, expected = train(build, tmp_path)
    extra = run_on_ranks(2, resume, build, tmp_path / "checkpoint-2", tmp_path / "ours")[0]
    assert_same_tensors(flat_tensors(open_checkpoint(tmp_path / "ours", Hints())), expected)
    assert (extra["global_step"], extra["scheduler"]["last_epoch"]) == (2, 2)


def test_peft_loads_the_adapter(tmp_path):
    model, _ = train(lora, tmp_path)
    (tmp_path / "whole").mkdir()
    torch.save(model.state_dict(), tmp_path / "whole" / "model.pt")
    model.peft_config["default"].save_pretrained(tmp_path / "whole")
    for name in ("checkpoint-2", "whole"):
        cli("convert", tmp_path / name, tmp_path / f"{name} out", "--to", "hf")
        assert report("diff", tmp_path / f"{name} out", tmp_path / "checkpoint-2", "--weights-only")["same"]
        assert_same_tensors(
            peft.PeftModel.from_pretrained(llama(), tmp_path / f"{name} out").state_dict(), model.state_dict()
        )


@pytest.mark.parametrize("method", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_peft_loads_a_tuned_prompt(tmp_path, method):
    model = peft.get_peft_model(llama(), method(task_type="CAUSAL_LM", num_virtual_tokens=3))
    model.save_pretrained(tmp_path / "own")
    model.peft_config["default"].save_pretrained(tmp_path / "whole")
    torch.save(model.state_dict(), tmp_path / "whole" / "model.pt")
    for name in ("own", "whole"):
        cli("convert", tmp_path / name, tmp_path / f"{name} out", "--to", "hf")
        loaded = peft.PeftModel.from_pretrained(llama(), tmp_path / f"{name} out")
        assert_same_tensors(peft.get_peft_model_state_dict(loaded), peft.get_peft_model_state_dict(model))


def test_transformers_finds_every_chat_template(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.chat_template = {"default": "{{ messages }}", "tool_use": "tools é"}
    for each in (tokenizer, llama()):
        each.save_pretrained(tmp_path / "in")
    assert "left out" not in cli("convert", tmp_path / "in", tmp_path / "out", "--to", "hf", "--dtype", "bf16")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tokenizer.chat_template
    assert json.loads((tmp_path / "out" / "config.json").read_text())["dtype"] == "bfloat16"


def test_accelerate_merges_our_distributed_checkpoint(tmp_path):
    sample = Sample("deepspeed_zero3_w2")
    cli("convert", sample.folder, tmp_path / "out", "--to", "dcp", "--weights-only")
    accelerate.utils.merge_fsdp_weights(tmp_path / "out", tmp_path / "merged")
    assert_same_tensors(load_file(tmp_path / "merged" / "model.safetensors"), sample.weights)
