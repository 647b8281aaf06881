"""A small BERT under transformers' `Trainer`, which takes all its own flags."""

import torch
import transformers

(arguments,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses()
transformers.set_seed(0)
sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "max_position_embeddings": 8}
model = transformers.BertForMaskedLM(transformers.BertConfig(num_hidden_layers=2, num_attention_heads=2, **sizes))
rows = [{"input_ids": tokens, "labels": tokens.flip(0)} for tokens in torch.randint(50, (32, 8))]
trainer = transformers.Trainer(model, arguments, train_dataset=rows[:24], eval_dataset=rows[24:])
trainer.train(arguments.resume_from_checkpoint)
