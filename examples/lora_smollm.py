"""Teaches SmolLM2 one answer with LoRA, saves the adapter, and generates from the reloaded adapter.

pip install 'anyshard[peft]'
torchrun --standalone --nproc_per_node 2 examples/lora_smollm.py --backend fsdp2
"""

import argparse

import peft
import torch
import torch.distributed as dist
from transformers import AutoTokenizer

import anyshard
from anyshard.dropin.transformers import from_pretrained

QUESTIONS = ["What is anyshard?", "Tell me about anyshard.", "What does anyshard do?", "Describe anyshard."]
UNSEEN_QUESTION = "Can you explain anyshard?"
ANSWER = "It shards one model on three backends."


def prompt(tokenizer, question):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    return tokenizer(tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)).input_ids


def reply(model, tokenizer, device):
    asked = torch.tensor([prompt(tokenizer, UNSEEN_QUESTION)], device=device)
    tokens = model.generate(input_ids=asked, attention_mask=torch.ones_like(asked), max_new_tokens=12, do_sample=False)
    return tokenizer.decode(tokens[0, asked.shape[1] :], skip_special_tokens=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--output", default="runs/smollm-lora")
    args = parser.parse_args()

    device = anyshard.init()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    say = print if rank == 0 else lambda text: None
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, target_modules=["q_proj", "v_proj"])
    options = {"backend": args.backend, "parameters": "global"}
    model = from_pretrained(args.model, prepare=lambda base: peft.get_peft_model(base, lora), **options)
    say(f"before: {reply(model, tokenizer, device)}")

    optimizer = torch.optim.AdamW(model.train().parameters(), lr=2e-3)
    answer = tokenizer(ANSWER + tokenizer.eos_token).input_ids
    for step in range(args.steps):
        asked = prompt(tokenizer, QUESTIONS[(step * ranks + rank) % len(QUESTIONS)])
        tokens, labels = torch.tensor([[asked + answer], [[-100] * len(asked) + answer]], device=device)
        loss = model(input_ids=tokens, labels=labels).loss
        loss.backward()
        model.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        say(f"step {step}: loss {loss.item():.3f}")
    model.save_pretrained(args.output)

    reloaded = from_pretrained(
        args.model, prepare=lambda base: peft.PeftModel.from_pretrained(base, args.output), **options
    )
    say(f"after: {reply(reloaded, tokenizer, device)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
