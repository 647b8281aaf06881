"""Fine-tunes distilgpt2 on Python's documentation with transformers' own Trainer. No rank loads the whole model.

pip install 'anyshard[trainer]'
torchrun --standalone --nproc_per_node 2 examples/trainer_gpt2.py --backend fsdp2
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer, Trainer, TrainingArguments

from anyshard.dropin.transformers import from_pretrained

LENGTH, HELD_OUT = 64, 9


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--output", default="runs/gpt2-trainer")
    args = parser.parse_args()

    arguments = TrainingArguments(
        args.output,
        use_cpu=not torch.cuda.is_available(),
        max_steps=args.steps,
        per_device_train_batch_size=2,
        learning_rate=1e-4,
        eval_strategy="steps",
        eval_steps=4,
        eval_on_start=True,
        logging_steps=4,
        save_strategy="no",
        disable_tqdm=True,
    )
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer("\n".join(topics[topic] for topic in sorted(topics)), verbose=False).input_ids)
    rows = [{"input_ids": row, "labels": row} for row in tokens.split(LENGTH)[:-1]]

    model = from_pretrained(args.model, backend=args.backend)  # the only line for anyshard
    trainer = Trainer(model, arguments, train_dataset=rows[HELD_OUT:], eval_dataset=rows[:HELD_OUT])
    trainer.train()
    trainer.save_model()

    if trainer.is_world_process_zero():  # one rank may use the model alone
        tokenizer.save_pretrained(args.output)
        prompt = tokenizer("The for statement", return_tensors="pt").to(arguments.device)
        print(tokenizer.decode(model.eval().generate(**prompt, max_new_tokens=10, do_sample=False)[0]))


if __name__ == "__main__":
    main()
