"""Tiny models of transformers, with no options."""

import pytest
from transformers import BartConfig, BartForConditionalGeneration, Dinov2Config, Dinov2Model

from parity import pair, tokens, train_both, vectors
from ranks import on_ranks


def bart():
    sizes = {
        f"{part}_{name}": size
        for part in ("encoder", "decoder")
        for name, size in [("layers", 2), ("attention_heads", 3), ("ffn_dim", 7)]
    }
    return BartForConditionalGeneration(
        BartConfig(vocab_size=11, d_model=9, max_position_embeddings=8, dropout=0, init_std=0.2, **sizes)
    )


def bart_loss(model, step, index):
    return model(input_ids=tokens(step, index), labels=tokens(step + 9, index)).loss


@on_ranks(3)
def test_bart_keeps_its_tied_embeddings(backend):
    model, plain = pair(bart, backend=backend)
    assert len(model.plan.units) == 5
    train_both(model, plain, bart_loss)
    assert model.lm_head.weight is model.model.encoder.embed_tokens.weight


@pytest.mark.parametrize("whose", ["ours", "its own"])
@on_ranks(2)
def test_bart_with_activation_checkpointing(sharding_backend, whose):
    model, plain = pair(bart, backend=sharding_backend, activation_checkpointing="full" if whose == "ours" else None)
    if whose == "its own":
        model.gradient_checkpointing_enable()
    train_both(model, plain, lambda each, step, index: each(input_ids=tokens(step, index)).logits.square().mean())


@on_ranks(3)
def test_dinov2(backend):
    config = Dinov2Config(
        hidden_size=9, num_hidden_layers=2, num_attention_heads=3, image_size=8, patch_size=4, initializer_range=0.2
    )
    model, plain = pair(lambda: Dinov2Model(config), backend=backend, find_unused_parameters=True)
    assert {"encoder.layer.0", "encoder.layer.1"} <= {unit.name for unit in model.plan.units}

    def loss(each, step, index):
        output = each(vectors(step, index, (2, 3, 8, 8)), output_hidden_states=True)
        return output.pooler_output[:, 0].mean() + output.hidden_states[1].square().mean()

    train_both(model, plain, loss)
