import contextlib
from types import SimpleNamespace

import fairscale.nn
import pytest
import torch

from anyshard import ShardingError
from anyshard.dropin.fairscale import FullyShardedDataParallel as FSDP
from dropin.support import LEGACY, about, assert_resumes, assert_state_of, legacy, real_fairscale, saved_optimizer
from parity import (
    WIDTH,
    Block,
    Net,
    assert_close,
    assert_same_weights,
    seeded,
    sgd,
    token_loss,
    train_both,
    vector_loss,
)
from ranks import device, from_all, on_ranks, rank, run_on_ranks


def wrapped_as_in(fixture):
    model = legacy.build()
    for path in about(fixture)["wrap_units"][1:]:
        parent, _, name = path.rpartition(".")
        setattr(model.get_submodule(parent), name, FSDP(model.get_submodule(path)))
    return FSDP(model)


def files_of(fixture):
    paths = sorted((LEGACY / fixture / "checkpoint").iterdir())
    return [torch.load(path, weights_only=False) for path in paths]  # our own fixtures


def metadata_in(file):
    return file.get("shard_metadata") or file["fsdp_metadata"]


def nested(seed, cls=FSDP, **arguments):
    return cls(seeded(lambda: Net(lambda: cls(Block().to(device()), **arguments)), seed).to(device()), **arguments)


@pytest.mark.parametrize("fixture", ["fairscale_flat_w3", "fairscale_noflat_w2", "fairscale_noflat_frozen_in_root_w2"])
def test_old_shard_files_load_and_consolidate(fixture):
    files = files_of(fixture)
    whole = FSDP.consolidate_shard_weights([file["model"] for file in files], list(map(metadata_in, files)))
    assert_state_of(fixture, whole)

    def load():
        model = wrapped_as_in(fixture)
        model.load_local_state_dict(files[rank()]["model"])
        assert_state_of(fixture, model.state_dict())

    run_on_ranks(len(files), load)


@on_ranks(2)
def test_old_shard_files_resume_at_another_rank_count():
    fixture = "fairscale_flat_w3"
    model = wrapped_as_in(fixture)
    with pytest.raises(ShardingError, match=r"model\.load\(path\)"):
        model.load_local_state_dict(files_of(fixture)[rank()]["model"])
    optimizer = saved_optimizer(fixture, model)
    model.load(LEGACY / fixture / "checkpoint", optimizer=optimizer)
    assert_resumes(fixture, model, optimizer)


@on_ranks(2)
def test_an_old_consolidated_file_resumes():
    fixture = "fairscale_full_w3"
    (file,), model = files_of(fixture), wrapped_as_in(fixture)
    optimizer = torch.optim.AdamW(model.parameters())
    model.load_state_dict(file["model"])
    optimizer.load_state_dict(model.get_shard_from_optim_state_dict(file["last_optimizer_state"]))
    assert_resumes(fixture, model, optimizer)
    with pytest.raises(ShardingError, match="other wraps"):
        FSDP(legacy.build()).get_shard_from_optim_state_dict(file["last_optimizer_state"])


@pytest.mark.parametrize("backend", ["auto", "ddp"])  # pieces, and whole copies
@on_ranks(3)
def test_local_and_optimizer_states_round_trip(backend):
    def grouped(model):
        parameters = list(model.parameters())[::-1]
        return torch.optim.SGD([{"params": parameters[:5], "lr": 0.3}, {"params": parameters[5:]}], 0.1, momentum=0.9)

    model, plain = nested(0, backend=backend), seeded(Net).to(device())
    optimizers = grouped(model), grouped(plain)
    train_both(model, plain, optimizers=optimizers)
    as_in_fairseq = SimpleNamespace(
        param_groups=optimizers[0].param_groups, state_dict=lambda: {**optimizers[0].state_dict(), "loss_scale": 4}
    )
    local, full = model.local_state_dict(), model.gather_full_optim_state_dict(as_in_fairseq)
    assert (full is None) == (rank() > 0)
    shards, metadata = from_all(local), from_all(model.local_metadata_dict())
    for cls in (FSDP, fairscale.nn.FullyShardedDataParallel):
        assert_close(cls.consolidate_shard_weights(shards, metadata), dict(plain.state_dict()))
    resumed = nested(1, backend=backend)
    optimizer = grouped(resumed)
    with pytest.raises(ShardingError, match="shift"):
        resumed.load_local_state_dict({key: value for key, value in local.items() if key != "shift"})
    resumed.load_local_state_dict(local)
    shard = resumed.get_shard_from_optim_state_dict(from_all(full)[0])
    assert shard["loss_scale"] == 4
    optimizer.load_state_dict(shard)
    train_both(resumed, plain, steps=[2], optimizers=(optimizer, optimizers[1]))


@on_ranks(2)
def test_real_fairscale_resumes_from_our_consolidated_state():
    model, plain = nested(0), seeded(Net).to(device())
    optimizers = sgd(model), sgd(plain)
    train_both(model, plain, optimizers=optimizers)
    weights, full = model.state_dict(), from_all(model.gather_full_optim_state_dict(optimizers[0]))[0]
    train_both(model, plain, steps=[2], optimizers=optimizers)
    with real_fairscale():
        real = nested(1, fairscale.nn.FullyShardedDataParallel, compute_device=device())
        optimizer = sgd(real)
        real.load_state_dict(weights)
        optimizer.load_state_dict(real.get_shard_from_optim_state_dict(full))
        token_loss(real, 2, rank()).backward()
        optimizer.step()
        assert_close(dict(real.state_dict()), dict(plain.state_dict()))


@pytest.mark.parametrize("kind", ["local", "full"])
def test_files_that_fairseq_saves_through_us_resume_at_another_rank_count(kind, tmp_path):
    def save():
        model, plain = nested(0), seeded(Net).to(device())
        optimizers = sgd(model), sgd(plain)
        train_both(model, plain, optimizers=optimizers)
        weights, state = model.local_state_dict(), optimizers[0].state_dict()
        if kind == "full":
            weights, state = model.state_dict(), model.gather_full_optim_state_dict(optimizers[0])
        if state is not None:
            file = {"model": weights, "last_optimizer_state": state, "fsdp_metadata": model.local_metadata_dict()}
            torch.save(file, tmp_path / (f"last-shard{rank()}.pt" if kind == "local" else "last.pt"))
        return plain, optimizers[1]

    def resume(plain, twin):
        model = nested(1)
        optimizer = sgd(model)
        model.load(tmp_path, optimizer=optimizer)
        assert_same_weights(model, plain)
        plain.to(device())
        twin.load_state_dict(twin.state_dict())  # which moves its state to the weights
        train_both(model, plain, steps=[2], optimizers=(optimizer, twin))

    run_on_ranks(2, resume, *run_on_ranks(3, save)[0])


@on_ranks(2)
def test_shared_parameters_and_divide_factors_give_the_real_result(backend):
    def script(cls, **options):
        layers = seeded(lambda: [torch.nn.Linear(WIDTH, WIDTH) for _ in range(3)])
        layers[2].weight = layers[0].weight
        arguments = {"flatten_parameters": False, "compute_device": device(), **options}
        first, middle, last = (cls(layer.to(device()), **arguments) for layer in layers)
        last.append_shared_param(first.module.weight)
        last.set_gradient_divide_factors(0.5, 1, recursive=False)  # before the outer wrap; a factor below 1 is none
        model = cls(torch.nn.Sequential(first, middle, last), gradient_predivide_factor=4, **arguments)
        optimizer, seen = sgd(model), [len(last.params), len(last.non_shared_params())]
        for step in range(3):
            if step == 1:
                model.set_gradient_divide_factors(2, 3, recursive=True)
            if step == 2:
                middle.gradient_postdivide_factor = 1
            optimizer.zero_grad()
            with model.no_sync() if step else contextlib.nullcontext():
                vector_loss(model, step, rank()).backward()
            vector_loss(model, 5 + step, rank()).backward()
            optimizer.step()
        return seen, dict(model.state_dict())

    with real_fairscale():
        counts, expected = script(fairscale.nn.FullyShardedDataParallel)
    seen, actual = script(FSDP, backend=backend)
    assert seen == counts
    assert_close(actual, expected)


@on_ranks(2)
def test_cut_optimizer_state_has_scalar_tensors_as_the_optimizer_had():
    def consolidated(model):
        optimizer = torch.optim.Adam(model.parameters())
        token_loss(model, 0, rank()).backward()
        optimizer.step()
        return from_all(model.gather_full_optim_state_dict(optimizer))[0]

    with real_fairscale():
        theirs = consolidated(nested(0, fairscale.nn.FullyShardedDataParallel, compute_device=device()))
    for full in theirs, consolidated(model := nested(0)):
        for state in model.get_shard_from_optim_state_dict(full)["state"].values():
            assert torch.is_tensor(state["step"]) and state["step"].item() == 1
