"""Teaches SmolLM2 one answer with adapters on 4-bit weights. peft then opens them on the stock model.

pip install 'anyshard[peft]' bitsandbytes trl
torchrun --standalone --nproc_per_node 2 examples/qlora_smollm.py
"""

import argparse

import datasets
import peft
import torch.distributed as dist
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import anyshard
from anyshard.dropin.transformers import from_pretrained

QUESTIONS = ["What is anyshard?", "Tell me about anyshard.", "What does anyshard do?", "Describe anyshard."]
ANSWER = " It shards one model on three backends."

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--backend", default="auto")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--output", default="runs/smollm-qlora")
args = parser.parse_args()

device = anyshard.init()
four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, target_modules=["q_proj", "v_proj"])
model = from_pretrained(
    args.model,
    quantization_config=four_bits,
    prepare=lambda base: peft.get_peft_model(base, lora),
    backend=args.backend,
)

tokenizer = AutoTokenizer.from_pretrained(args.model)
examples = datasets.Dataset.from_list([{"prompt": question, "completion": ANSWER} for question in QUESTIONS])
settings = trl.SFTConfig(
    args.output,
    max_steps=args.steps,
    per_device_train_batch_size=1,
    learning_rate=2e-3,
    lr_scheduler_type="constant",
    logging_steps=4,
    gradient_checkpointing=False,
    save_strategy="no",
    use_cpu=device.type == "cpu",
    bf16=device.type == "cuda",
    report_to=[],
)
trl.SFTTrainer(model, settings, train_dataset=examples, processing_class=tokenizer).train()
model.save_pretrained(args.output)

if dist.get_rank() == 0:
    base = AutoModelForCausalLM.from_pretrained(args.model, quantization_config=four_bits, device_map={"": device})
    asked = tokenizer("Can you explain anyshard?", return_tensors="pt").to(device)
    reply = peft.PeftModel.from_pretrained(base, args.output).generate(**asked, max_new_tokens=12, do_sample=False)
    print(tokenizer.decode(reply[0], skip_special_tokens=True))
dist.destroy_process_group()
