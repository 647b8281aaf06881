"""Released packages that were written for fairscale, unmodified."""

import esm
import torch

from anyshard.dropin import fairscale as dropin
from parity import assert_close, generator_for, seeded, train_both
from ranks import device, on_ranks

dropin.install()
from torchscale.architecture.config import DecoderConfig  # noqa: E402
from torchscale.architecture.decoder import Decoder  # noqa: E402

dropin.uninstall()


def tokens(step, index):
    return torch.randint(4, 23, (2, 6), generator=generator_for(step, index)).to(device())


@on_ranks(3)
def test_torchscale_wraps_and_checkpoints_its_own_layers(backend):
    def decoder(is_wrapped):
        sizes = {
            "decoder_embed_dim": 12,
            "decoder_ffn_embed_dim": 17,
            "decoder_attention_heads": 2,
            "decoder_layers": 2,
        }
        config = DecoderConfig(
            vocab_size=23, fsdp=is_wrapped, checkpoint_activations=is_wrapped, deepnorm=True, **sizes
        )
        return Decoder(config, embed_tokens=torch.nn.Embedding(23, 12))

    def loss(model, step, index):
        logits, _ = model(tokens(step, index))
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens(step, index).roll(1).flatten())

    dropin.install(backend)
    from fairscale.nn import FullyShardedDataParallel, enable_wrap, wrap

    with enable_wrap(wrapper_cls=FullyShardedDataParallel):
        model = wrap(seeded(lambda: decoder(True)))  # deepnorm scales the weights of layers that are wrapped already
    assert [unit.name for unit in model.plan.units] == ["", "layers.0", "layers.1"]
    train_both(model, seeded(lambda: decoder(False)).to(device()), loss)


@on_ranks(2)
def test_esm_infers_with_offload_and_mixed_precision(sharding_backend):
    def esm2():
        return esm.ESM2(num_layers=2, embed_dim=16, attention_heads=2).eval()

    dropin.install(sharding_backend)
    from fairscale.nn.data_parallel import FullyShardedDataParallel
    from fairscale.nn.wrap import enable_wrap, wrap

    arguments = {"flatten_parameters": True, "state_dict_device": torch.device("cpu"), "cpu_offload": True}
    for is_mixed, tolerance in ((False, 1e-6), (True, 2e-2)):
        model = seeded(esm2)
        with enable_wrap(wrapper_cls=FullyShardedDataParallel, mixed_precision=is_mixed, **arguments):
            for name, layer in model.layers.named_children():
                setattr(model.layers, name, wrap(layer))
            model = wrap(model)
        with torch.no_grad():
            ours, theirs = (
                each(tokens(0, 0), repr_layers=[2], return_contacts=True) for each in (model, seeded(esm2).to(device()))
            )
        assert ours["representations"][2].dtype == (torch.float16 if is_mixed else torch.float32)
        assert_close(ours["representations"][2].float(), theirs["representations"][2], tolerance)
        assert_close(ours["contacts"].float(), theirs["contacts"], tolerance)
