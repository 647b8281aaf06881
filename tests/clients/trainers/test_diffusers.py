import diffusers
import pytest
import safetensors.torch
import torch

from anyshard import ShardingError
from anyshard.dropin.transformers import from_pretrained
from anyshard.formats.detect import Hints, open_checkpoint
from anyshard.formats.export.folder import OutputFolder
from anyshard.formats.export.pretrained import write_pretrained
from formats.samples import assert_same_tensors, cli, report
from parity import assert_close, assert_same_weights, seeded, train_both, vectors
from ranks import device, on_ranks, rank

FILE = "diffusion_pytorch_model.safetensors"
BLOCKS = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
MODELS = {
    "unet": lambda: diffusers.UNet2DModel(8, 4, 4, block_out_channels=(8, 8), norm_num_groups=4, **BLOCKS),
    "transformer": lambda: diffusers.DiTTransformer2DModel(2, 4, 4, num_layers=2, sample_size=8, num_embeds_ada_norm=5),
}


def loss(model, step, index):
    labels = {"class_labels": torch.tensor([1, 2], device=device())} if "num_embeds_ada_norm" in model.config else {}
    times = torch.tensor([3, 40], device=device())
    return model(vectors(step, index, (2, 4, 8, 8)), times, **labels).sample.square().mean()


@pytest.mark.parametrize("name", MODELS)
@on_ranks(2)
def test_a_model_loads_trains_and_is_saved_under_the_same_names(name, sharding_backend, tmp_path):
    plain = seeded(MODELS[name]).eval()
    if rank() == 0:
        plain.save_pretrained(tmp_path / name)
    torch.distributed.barrier()
    model = from_pretrained(tmp_path, subfolder=name, backend=sharding_backend, find_unused_parameters=True)
    assert type(model.module) is type(plain) and len(model.plan.units) > 2
    train_both(model, plain.to(device()), loss, steps=[0], tolerance=1e-4)
    model.save_pretrained(tmp_path / "tuned")
    saved, first = (safetensors.torch.load_file(tmp_path / each / FILE) for each in ("tuned", name))
    assert saved.keys() == first.keys()
    assert_close(type(plain).from_pretrained(tmp_path / "tuned").state_dict(), plain.state_dict(), 1e-4)


@on_ranks(2)
def test_parts_dtypes_and_mistakes(tmp_path):
    if rank() == 0:
        diffusers.DDPMPipeline(seeded(MODELS["unet"]), diffusers.DDPMScheduler()).save_pretrained(
            tmp_path, max_shard_size="20KB"
        )
    torch.distributed.barrier()
    with pytest.warns(UserWarning, match="no fp32 copy"):
        model = from_pretrained(tmp_path / "unet", diffusers.UNet2DModel, dtype="bf16")
    assert_same_weights(model, seeded(MODELS["unet"]).bfloat16(), 0)
    with pytest.raises(ShardingError, match="is a pipeline"):
        from_pretrained(tmp_path)
    with pytest.raises(ShardingError, match="Did you mean 'dropout'"):
        from_pretrained(tmp_path / "unet", drop_out=0.1)


@pytest.mark.parametrize("name", MODELS)
def test_diffusers_loads_a_converted_model(name, tmp_path, monkeypatch):
    model = seeded(MODELS[name])
    monkeypatch.setattr("anyshard.cli.factory.find_function", lambda spec: MODELS[name])
    model.save_pretrained(tmp_path / "saved", max_shard_size="10KB")
    torch.save(model.state_dict(), tmp_path / "plain.pt")
    cli("convert", tmp_path / "saved", tmp_path / "copied", "--to", "hf")
    cli("convert", tmp_path / "plain.pt", tmp_path / "built", "--to", "hf", "--model", "net.py:build")
    contents = open_checkpoint(tmp_path / "plain.pt", Hints())
    write_pretrained(contents, OutputFolder(tmp_path / "split"), "diffusion_pytorch_model", max_file_bytes=10_000)
    model.save_config(tmp_path / "split")
    for folder in ("copied", "built", "split"):
        assert_same_tensors(type(model).from_pretrained(tmp_path / folder).state_dict(), model.state_dict())
        assert report("diff", tmp_path / folder, tmp_path / "plain.pt")["same"]
    model.save_config(tmp_path)
    torch.save({f"net.{key}": value for key, value in model.state_dict().items()}, tmp_path / "plain.pt")
    assert "Pass --select net" in cli("convert", tmp_path / "plain.pt", tmp_path / "out", "--to", "hf", status=2)
    cli("convert", tmp_path / "plain.pt", tmp_path / "out", "--to", "hf", "--select", "net")
    assert_same_tensors(type(model).from_pretrained(tmp_path / "out").state_dict(), model.state_dict())
