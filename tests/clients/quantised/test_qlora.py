"""Adapters on the quantised weights of bitsandbytes and torchao."""

import copy
import io
import os
import types

import bitsandbytes
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchao import quantization
from transformers import BitsAndBytesConfig, LlamaForCausalLM

from anyshard import ShardedModel, ShardingError
from anyshard.dropin import ddp
from anyshard.dropin.transformers import from_pretrained
from anyshard.plan.packed import scales_of
from anyshard.state import packed_modules, sharded_state_of
from dropin.support import text_loss
from formats.samples import report
from parity import BACKENDS, assert_close, gathered_bytes, seeded, vectors
from ranks import device, on_ranks, rank, run_in_fork, run_on_ranks
from test_docs import blocks_of

WIDTH = 128


def four_bits(storage=torch.uint8, **options):
    return lambda: bitsandbytes.nn.Linear4bit(WIDTH, WIDTH, quant_type="nf4", quant_storage=storage, **options)


def int8():
    quantization.quantize_(layer := nn.Linear(WIDTH, WIDTH), quantization.Int8WeightOnlyConfig())
    return layer


class Nf4Linear(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(quantization.to_nf4(torch.randn(WIDTH, WIDTH) / 10), requires_grad=False)

    def forward(self, x):
        return nn.functional.linear(x, self.weight)


BASES = {
    "4 bits": four_bits(),
    "4 bits as fp32": four_bits(torch.float32, compress_statistics=False),
    "4 bits as bf16, with a bias that it casts": four_bits(torch.bfloat16, compute_dtype=torch.bfloat16),
    "8 bits": lambda: bitsandbytes.nn.Linear8bitLt(WIDTH, WIDTH, has_fp16_weights=False, threshold=2.0),
    "int8": int8,
    "nf4": Nf4Linear,
}


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.adapter = base().requires_grad_(False), nn.Sequential(nn.Linear(WIDTH, 2), nn.Linear(2, WIDTH))
        self.base.support_avx512bf16_for_cpu = False  # whose kernels round in another way

    def forward(self, x):
        return (self.base(x) + self.adapter(x)).tanh()


def net(base, seed=0):
    return seeded(lambda: nn.Sequential(*(Adapted(base) for _ in range(3))), seed)


def vector_loss(model, step, index):
    return model(vectors(step, index, (4, WIDTH))).float().square().mean()


def train(model, loss=vector_loss, steps=range(2), optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    for step in steps:
        optimizer.zero_grad()
        loss(model.train(), step, rank()).backward()
        optimizer.step()
    with torch.no_grad():
        return loss(model.eval(), 9, 0)


def averaged(module):
    """DDP cannot broadcast torchao's tensors."""
    module._ddp_params_and_buffers_to_ignore = [
        name for name, each in module.named_parameters() if not each.requires_grad
    ]
    return DistributedDataParallel(module.to(device()))


@on_ranks(2)
def test_adapters_train_as_under_ddp(sharding_backend):
    for name, base in BASES.items():
        model = ShardedModel(net(base, rank()), backend=sharding_backend, device=device())  # which also quantises
        assert_close(train(model), train(averaged(net(base))), 1e-6, name)
        assert not gathered_bytes(model)
        assert sum(slot.packs or 0 for bucket in model.plan.buckets() for slot in bucket.slots) == 3 * WIDTH * WIDTH
        assert_close(train(copy.deepcopy(model.module), steps=()), train(model, steps=()), 1e-6, name)


@on_ranks(2)
def test_the_ddp_drop_in_with_param_dtype(sharding_backend):
    names = ("4 bits as fp32", "8 bits", "int8", "nf4")
    expected = {name: train(averaged(net(BASES[name]))) for name in names}
    ddp.install(sharding_backend, param_dtype="bf16")
    for name in names:
        module = net(BASES[name]).to(device())
        train(module, steps=())  # the 8-bit layer then has the scales, and not its weight
        DistributedDataParallel(module)
        assert_close(train(DistributedDataParallel(module)), expected[name], 2e-2, name)


@on_ranks(2)
def test_wrappers_under_the_compiler_and_on_rank_0():
    model = ShardedModel(net(int8), compile={"backend": "aot_eager"})
    assert_close(train(model), train(averaged(net(int8))), 1e-4)
    state = ShardedModel(net(Nf4Linear)).state_dict(rank0_only=True)
    if rank() == 0:
        assert torch.equal(state["1.base.weight"].quantized_data, net(Nf4Linear)[1].base.weight.quantized_data)


@on_ranks(2)
def test_selective_checkpointing_of_a_layer_that_casts_its_bias():
    base = BASES["4 bits as bf16, with a bias that it casts"]
    model = ShardedModel(net(base), device=device(), activation_checkpointing="selective")
    assert_close(train(model), train(averaged(net(base))), 1e-6)


def bits_of(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    names = {key: getattr(value, "__tensor_flatten__", lambda: ([""],))()[0] for key, value in state.items()}
    tensors = (getattr(state[key], name, state[key]) for key in state for name in names[key])
    return [each.new_empty(each.numel()).copy_(each.reshape(-1)).view(torch.uint8).tolist() for each in tensors]


@pytest.mark.unforked
def test_a_full_save_restores_every_bit_on_other_ranks(tmp_path):
    def save():
        for number, base in enumerate(BASES.values()):
            ShardedModel(net(base), backend=BACKENDS[0], device=device()).save(tmp_path / str(number))

    def load():
        for number, (name, base) in enumerate(BASES.items()):
            model = ShardedModel(net(base, 1), device=device())
            model.load(tmp_path / str(number))
            assert bits_of(model) == bits_of(net(base).to(device())), name

    run_on_ranks(3, save)
    run_on_ranks(2, load)


CONFIGS = {
    "4bit": lambda: BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True),
    "8bit": lambda: BitsAndBytesConfig(load_in_8bit=True),
    "torchao": lambda: transformers.TorchAoConfig(quantization.Int8WeightOnlyConfig()),
}


def stock(folder, config=None):
    options = {"quantization_config": config} if config else {}
    options["use_kernels"] = False  # on a GPU it would fetch some from the hub
    model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map={"": device()}, **options)
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    return model


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    def write(folder):
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=64, initializer_range=0.2, attention_bias=True, **sizes)
        seeded(lambda: LlamaForCausalLM(config)).save_pretrained(folder / "plain")
        for name, make in CONFIGS.items():
            stock(folder / "plain", make()).save_pretrained(folder / name)

    run_in_fork(write, folder=(folder := tmp_path_factory.mktemp("models")))
    return folder


def with_lora(model, **options):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "down_proj"], **options)
    return seeded(lambda: peft.get_peft_model(model, config), 1)


@pytest.mark.parametrize("method", CONFIGS)
@on_ranks(2)
def test_from_pretrained_gives_the_stock_model_and_never_has_its_payloads(method, models, tmp_path):
    def prepare(model):
        model = with_lora(model, use_dora=method == "4bit")  # which computes with the quantised weights
        frozen = [each for each in model.parameters() if type(each) is not nn.Parameter]
        assert len(frozen) == 14 and not any(any(getattr(each, "qdata", each).stride()) for each in frozen)
        return model

    expected = train(
        averaged(with_lora(stock(models / "plain", CONFIGS[method]()), use_dora=method == "4bit")), text_loss
    )
    for folder, config in (("plain", CONFIGS[method]()), (method, None)):
        model = from_pretrained(models / folder, quantization_config=config, prepare=prepare)
        assert_close(train(model, text_loss), expected, 1e-5, folder)
    model.save_pretrained(tmp_path / "adapter")
    opened = peft.PeftModel.from_pretrained(stock(models / method), tmp_path / "adapter", torch_device=str(device()))
    assert_close(train(opened, text_loss, ()), expected)
    from_pretrained(models / "plain", quantization_config=CONFIGS[method]()).save_pretrained(tmp_path / "base")
    assert bits_of(stock(tmp_path / "base")) == bits_of(stock(models / method))


@pytest.mark.unforked
def test_adapters_resume_on_another_backend_and_rank_count(models, tmp_path):
    def same_batches(model, step, index):
        return text_loss(model, step, 0)

    def job(backend, steps, source=None):
        model = from_pretrained(models / "4bit", prepare=with_lora, backend=backend)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
        if source:
            model.load(source, optimizer)
        else:
            train(model, same_batches, range(1), optimizer)
            model.save(tmp_path / "run", optimizer, trained_only=True)
        return train(model, same_batches, steps, optimizer)

    expected = run_on_ranks(3, job, "fairscale", [1])[0]
    assert_close(run_on_ranks(2, job, "fsdp1", [1], tmp_path / "run")[0], expected)


@on_ranks(2)
def test_an_adapter_merges_into_4_bits(models, tmp_path):
    def prepare(model):
        return with_lora(model, init_lora_weights=False)

    merged = from_pretrained(models / "4bit", prepare=prepare).merge_and_unload()
    dist.barrier()
    assert_close(
        train(merged, text_loss, (), 1), train(prepare(stock(models / "4bit")).merge_and_unload(), text_loss, (), 1)
    )


@on_ranks(2)
def test_the_examples_of_the_page_run(models, tmp_path):
    os.chdir(tmp_path)
    streamed = {}
    names = {"peft": peft, "BitsAndBytesConfig": BitsAndBytesConfig, "optimizer": None, "device": device()}
    loading, moving = blocks_of("frozen")
    exec(loading.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(models / "plain")), names)
    train(names["model"], text_loss, optimizer=(optimizer := torch.optim.AdamW(names["model"].parameters())))
    exec(moving, {**names, "optimizer": optimizer, "engine": types.SimpleNamespace(load_weights=streamed.update)})
    assert streamed.keys() == names["model"].state_dict().keys()
    assert (tmp_path / "runs/adapter/adapter_config.json").exists()


@on_ranks(2)
def test_a_trained_quantised_weight_is_refused():
    with pytest.raises(ShardingError, match="'weight' is a Int8Params that trains"):
        ShardedModel(bitsandbytes.nn.Linear8bitLt(8, 8, has_fp16_weights=True))


@pytest.mark.parametrize("method", CONFIGS)
@on_ranks(2)
def test_the_plan_command_counts_what_a_rank_holds(method, models):
    planned, sharded = (
        report("plan", models / method, "--world-size", 2),
        sharded_state_of(from_pretrained(models / method)),
    )
    scales = [scale for _, module in packed_modules(sharded.root) for scale in scales_of(module).values()]
    assert planned["bytes_per_rank"]["weights"] == sum(
        each.nbytes for each in (*scales, *(g.shard for g in sharded.groups))
    )
    assert planned["parameters"] == stock(models / "plain").num_parameters()
