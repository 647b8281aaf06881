"""A small GPT-2 under transformers' `Trainer`, which takes all its own flags."""

import torch
import transformers

(arguments,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses()
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=51, n_embd=18, n_layer=2, n_head=2))
rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(51, (256, 8))]
transformers.Trainer(model, arguments, train_dataset=rows).train()
