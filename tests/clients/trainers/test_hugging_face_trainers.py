"""The trainers of transformers and TRL, and an accelerate loop, beside their stock runs."""

import copy
import fnmatch
import functools
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import accelerate
import pytest
import torch
import transformers

import anyshard
from anyshard import ShardingError, patching
from anyshard.dropin import ddp
from anyshard.dropin.transformers import ShardedCheckpoints, from_pretrained
from clients.trainers import hugging_face_jobs as jobs
from clients.trainers.hugging_face_jobs import SCRIPTS, Job
from clients.trainers.lightning_jobs import as_under_torchrun
from parity import SHARDING_BACKENDS, seeded
from patch_tables import assert_table_is_true, listed
from ranks import device, on_gpu, on_ranks, run_in_fork, run_on_ranks
from test_docs import blocks_of
from under_ddp import assert_same, plain

pytestmark = pytest.mark.unforked
BF16 = 2e-2


def core(*values):
    return pytest.param(*values, marks=pytest.mark.core)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    run_in_fork(jobs.write_model, folder=(folder := tmp_path_factory.mktemp("model")))
    return folder


@pytest.fixture(scope="module")
def run(source, tmp_path_factory):
    """A job's results by rank, and its output folder. Each job runs once."""

    @functools.cache
    def run(job):
        output = tmp_path_factory.mktemp("output")
        return job.run(source, output), output

    return run


def stock_of(job):
    return replace(job, way="stock", backend=None, sharded_checkpoints=False)


def assert_as_stock(run, job, tolerance=1e-4):
    assert_same(run(job)[0], run(stock_of(job))[0], tolerance, "the ranks' results")


@pytest.mark.parametrize("script", SCRIPTS)
def test_an_unedited_script_gives_its_stock_result(run, script, sharding_backend):
    assert_as_stock(run, Job(script, "run", sharding_backend))


@pytest.mark.parametrize("script", [core(each) for each in SCRIPTS])
def test_a_model_that_was_loaded_into_shards_gives_the_stock_result(run, script):
    assert_as_stock(run, Job(script, "from_pretrained", "fsdp2"))


@pytest.mark.parametrize(
    ("script", "way", "quantised"),
    [
        ("Trainer", "run", "8bit"),
        core("SFTTrainer", "run", "4bit"),
        ("SFTTrainer", "from_pretrained", "4bit"),
        ("Trainer", "shard", "4bit"),
        ("Trainer", "run", "int8"),
        ("Trainer", "run", "nf4"),
    ],
)
def test_qlora_gives_the_stock_result(run, script, way, quantised, sharding_backend):
    assert_as_stock(run, Job(script, way, sharding_backend, lora=True, quantised=quantised))


@pytest.mark.parametrize("backend", ["fairscale", "fsdp1"])
@pytest.mark.parametrize("script", SCRIPTS)
def test_the_result_of_shard_gives_the_stock_result(run, script, backend):
    assert_as_stock(run, Job(script, "shard", backend))


@pytest.mark.parametrize(("way", "backend"), [("run", "fsdp2"), ("from_pretrained", "fsdp1")])
@pytest.mark.parametrize("script", SCRIPTS)
def test_bf16(run, script, way, backend):
    assert_as_stock(run, Job(script, way, backend, bf16=True))
    assert run(Job(script, bf16=True))[0][0]["saved"]["model.norm.weight"].dtype == torch.float32


@pytest.mark.parametrize("script", ["SFTTrainer", "DPOTrainer"])
def test_lora(run, script):
    assert_as_stock(run, Job(script, "from_pretrained", "fsdp2", lora=True))


@pytest.mark.parametrize(("way", "lora"), [("run", True), ("from_pretrained", False), ("from_pretrained", True)])
def test_dpo_makes_its_own_reference(run, way, lora):
    assert_as_stock(run, Job("DPOTrainer", way, "fsdp1", lora=lora, gives_reference=False))


def assert_each_resumes_the_other(run, job):
    (_, theirs), (_, ours) = run(stock_of(job)), run(job)
    expected = run(replace(stock_of(job), resumes=theirs))[0]
    assert_same(run(replace(job, resumes=theirs))[0], expected, 1e-4, "from the stock run")
    assert_same(run(replace(stock_of(job), resumes=ours))[0], expected, 1e-4, "from our run")


@pytest.mark.parametrize(("way", "backend"), [("run", "fairscale"), ("from_pretrained", "fsdp2")])
@pytest.mark.parametrize("script", SCRIPTS)
def test_each_resumes_the_other(run, script, way, backend):
    assert_each_resumes_the_other(run, Job(script, way, backend))


@pytest.mark.parametrize(("script", "lora"), [core("Trainer", False), ("SFTTrainer", True), ("DPOTrainer", False)])
def test_sharded_checkpoints_resume_on_another_backend(run, script, lora):
    job = Job(script, "from_pretrained", "fsdp2", lora=lora, sharded_checkpoints=True)
    assert_as_stock(run, job)
    (expected, stock), (_, ours) = run(stock_of(job)), run(job)
    names = {path.name for path in (ours / "checkpoint-2").iterdir()}
    assert "anyshard" in names and not any(name.endswith((".safetensors", "optimizer.pt")) for name in names)
    for start in ours, stock:
        resumed = run(replace(job, way="run", backend="fairscale", resumes=start))[0]
        assert_same(resumed, expected, 1e-4, "resumed")


@pytest.mark.gpu
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_for_fsdp_runs_on_each_backend(run, script, version, sharding_backend):
    assert_as_stock(run, Job(script, "run", sharding_backend, fsdp=version))


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["FULL_STATE_DICT", "SHARDED_STATE_DICT"])
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("script", ["Trainer", "accelerate"])
def test_a_script_for_fsdp_and_its_stock_run_resume_each_other(run, script, version, form):
    assert_each_resumes_the_other(run, Job(script, "run", "fairscale", fsdp=version, fsdp_form=form))


@pytest.mark.gpu
@pytest.mark.parametrize("version", [1, 2])
def test_a_script_for_fsdp_trains_bf16_weights_in_fp32(run, version):
    job = Job("Trainer", "run", SHARDING_BACKENDS[0], fsdp=version, bf16=True, stored_dtype=torch.bfloat16)
    assert_as_stock(run, job, BF16)
    assert run(job)[0][0]["saved"]["model.norm.weight"].dtype == torch.float32


@pytest.mark.gpu
@pytest.mark.parametrize("version", [1, 2])
def test_a_script_for_fsdp_loads_on_rank_0_only(run, version):
    assert_as_stock(run, Job("Trainer", "run", "fairscale", fsdp=version, loads_on_rank_0=True))


def refused_with_fsdp(job, source, output):
    jobs.start_as_torchrun_does()
    with pytest.raises(ShardingError, match=r"is sharded.*Drop"):
        jobs.with_trainer(job, source, output)


@pytest.mark.gpu
@pytest.mark.parametrize("version", [1, 2])
def test_a_sharded_model_and_the_fsdp_setting_are_refused_together(source, tmp_path, version):
    run_on_ranks(2, refused_with_fsdp, Job("Trainer", "from_pretrained", "fsdp2", fsdp=version), source, tmp_path)


def test_gradients_need_not_accumulate_whole(run):
    ours = run(Job("Trainer", "from_pretrained", "fsdp2", syncs_each_batch=True))[0]
    assert_same(ours, run(Job("Trainer"))[0], 1e-4, "the ranks' results")


def two_trainers(job, source, output):
    jobs.start_as_torchrun_does()
    if job.way == "run":
        ddp.install(job.backend)
    model, texts = job.load(source), jobs.datasets.Dataset.from_dict({"text": jobs.sentences(32)})
    options = {**job.arguments(output), "max_steps": 1, "eval_strategy": "no", "load_best_model_at_end": False}
    del options["accelerator_config"]  # which the first trainer edits
    jobs.SFTTrainer(model, jobs.SFTConfig(**options), None, texts).train()
    pairs = jobs.datasets.load_from_disk(output / "pairs")  # beside which TRL's ranks share what they precompute
    jobs.DPOTrainer(model, None, jobs.DPOConfig(**options, precompute_ref_log_probs=True), None, pairs).train()
    return plain(dict(model.state_dict()))


def test_one_model_goes_from_one_trainer_to_the_next(source, tmp_path):
    def weights(way):
        jobs.preferences().save_to_disk(tmp_path / way / "pairs")
        return run_on_ranks(2, two_trainers, Job("", way, "fsdp2", bf16=True), source, tmp_path / way)

    stock, *ours = map(weights, ["stock", "run", "from_pretrained"])
    for each in ours:
        assert_same(each, stock, 1e-4, "weights")


def translations(is_sharded, output):
    jobs.start_as_torchrun_does()
    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
    model = seeded(lambda: transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=31, **sizes)))
    options = {**Job("").arguments(output), "max_steps": 2, "load_best_model_at_end": False, "eval_strategy": "no"}
    arguments = transformers.Seq2SeqTrainingArguments(**options, predict_with_generate=True, generation_num_beams=2)
    model = anyshard.shard(model, device=device()) if is_sharded else model
    trainer = transformers.Seq2SeqTrainer(model, arguments, train_dataset=jobs.rows(16))
    trainer.train()
    predicted = trainer.predict(jobs.rows(7), max_new_tokens=3)
    return [predicted.predictions.tolist(), predicted.metrics["test_loss"]]


def test_a_trainer_generates_as_it_evaluates(tmp_path):
    stock, ours = (run_on_ranks(2, translations, each, tmp_path / str(each)) for each in (False, True))
    assert_same(ours, stock, 1e-4, "predictions")


@pytest.mark.skipif(on_gpu(), reason="the script chooses its own device")
def test_the_example_trains_and_saves(tmp_path):
    run_in_fork(jobs.write_model, folder=(source := tmp_path / "model"), pad_token_id=None)  # all its words are unknown
    example = Path(__file__).parents[3] / "examples" / "trainer_gpt2.py"
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", "2", example]
    done = subprocess.run(
        [*command, "--model", source, "--output", tmp_path], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    before, after = (jobs.LlamaForCausalLM.from_pretrained(each).model.norm.weight for each in (source, tmp_path))
    assert not torch.equal(before, after)


@pytest.mark.core
@on_ranks(2)
def test_the_example_of_the_page_runs(source, tmp_path):
    os.chdir(tmp_path)
    jobs.start_as_torchrun_does()
    os.environ["ACCELERATE_USE_CPU"] = str(not on_gpu())
    exec(blocks_of("trainers")[0].replace("distilbert/distilgpt2", str(source)), {"rows": jobs.rows(4)})
    torch.distributed.barrier()
    before, after = (jobs.LlamaForCausalLM.from_pretrained(each).model.norm.weight for each in (source, "runs/a"))
    assert not torch.equal(before, after)


def head_in_a_new_forward(source):
    jobs.start_as_torchrun_does()
    model = from_pretrained(source, parameters="global", param_dtype="bf16")
    model.module.forward = lambda: model.module.lm_head.weight.dtype  # as TRL's computes with it
    assert accelerate.Accelerator(cpu=not on_gpu()).prepare_model(model, evaluation_mode=True)() == torch.bfloat16


def test_a_forward_that_was_replaced_runs_with_the_root_gathered(source):
    run_on_ranks(2, head_in_a_new_forward, source)


def test_sharded_checkpoints_may_hold_only_the_model(run):
    job = Job("Trainer", "from_pretrained", "fsdp2", sharded_checkpoints=True, save_only_model=True)
    ours, stock = (run(replace(each, resumes=run(each)[1]))[0] for each in (job, stock_of(job)))
    assert_same(ours, stock, 1e-4, "resumed")


def refusals(source, output):
    jobs.start_as_torchrun_does()
    arguments = transformers.TrainingArguments(output, use_cpu=not on_gpu(), report_to=[])
    local = from_pretrained(source, parameters="local")
    with pytest.raises(ShardingError, match="Drop parameters='local'"):
        transformers.Trainer(local, arguments)
    with pytest.raises(ShardingError, match=r"is sharded.*parameters='global'"):
        accelerate.Accelerator(cpu=not on_gpu()).prepare(local)
    with pytest.raises(ShardingError, match=r"Return its `\.module`"):
        transformers.Trainer(None, arguments, model_init=lambda: from_pretrained(source, parameters="global"))
    tuned = Job("DPOTrainer", "from_pretrained", "fsdp2", lora=True, is_tuned=True, gives_reference=False)
    with pytest.raises(ShardingError, match="prepare"):  # it would add an adapter for its reference
        jobs.with_dpo(tuned, source, output)
    with pytest.raises(ShardingError, match="prepare"):
        texts, lora = jobs.datasets.Dataset.from_dict({"text": jobs.sentences(2)}), jobs.peft.LoraConfig()
        settings = jobs.SFTConfig(**Job("").arguments(output))
        jobs.SFTTrainer(from_pretrained(source, parameters="global"), settings, None, texts, texts, peft_config=lora)
    unsharded = Job("Trainer", sharded_checkpoints=True)
    with pytest.raises(ShardingError, match="needs one sharded model"):
        jobs.with_trainer(unsharded, source, output)


@pytest.mark.core
def test_what_would_go_wrong_is_refused(source, tmp_path):
    run_on_ranks(2, refusals, source, tmp_path)


def patches_made(source, output):
    jobs.start_as_torchrun_does()
    model = anyshard.shard(jobs.LlamaForCausalLM.from_pretrained(source))
    trainer = transformers.Trainer(model, transformers.TrainingArguments(output, use_cpu=not on_gpu(), report_to=[]))
    assert trainer.model is model.module and type(copy.copy(trainer)) is transformers.Trainer
    return patching.MADE


@pytest.mark.core
def test_the_table_of_patches_is_true(source, tmp_path):
    made = set(run_on_ranks(2, patches_made, source, tmp_path)[0])
    lightnings = {name for pattern in listed("Lightning") for name in fnmatch.filter(made, pattern)}  # by other files
    assert_table_is_true("transformers, accelerate and peft", made - lightnings)


@on_ranks(2)
def test_a_module_around_a_sharded_model_is_not_dropped():
    outer = torch.nn.Sequential(anyshard.shard(torch.nn.Linear(2, 2)), torch.nn.Tanh())
    as_under_torchrun()
    assert accelerate.Accelerator(cpu=not on_gpu()).prepare(outer).module is outer


@pytest.mark.core
@pytest.mark.parametrize("name", ["_save_checkpoint", "_load_from_checkpoint"])
def test_a_renamed_method_that_sharded_checkpoints_override_is_refused(monkeypatch, name):
    monkeypatch.delattr(transformers.Trainer, name)
    with pytest.raises(ShardingError, match=rf"Trainer\.{name}, which transformers \d.* lacks"):
        type("ShardedTrainer", (ShardedCheckpoints, transformers.Trainer), {})
