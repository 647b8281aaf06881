"""`load` and `init` give what `load_state_dict` gives the plain model, whatever code its modules have for that."""

import collections
import contextlib
import json
import shutil

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from anyshard import ShardedModel, ShardingError
from anyshard.formats import index
from anyshard.formats.contents import StoredTensor
from anyshard.formats.manifest import read_manifest
from anyshard.plan.meta import parameters_on_meta
from formats.samples import cli
from parity import BACKENDS, seeded
from ranks import device, on_ranks, rank


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, 5), nn.Linear(5, 5)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def net(block):
    return nn.Sequential(block(), block())


def before(module, hook):
    module._register_load_state_dict_pre_hook(lambda state, prefix, *rest: hook(state, prefix))


def rename(state, prefix, old, new):
    for key in [key for key in state if key.startswith(prefix + old)]:
        state[prefix + new + key[len(prefix + old) :]] = state.pop(key)


class Derived(Block):
    """Its post-hooks read and edit the weights."""

    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.ones(5), persistent=False)
        self.register_load_state_dict_post_hook(lambda module, keys: setattr(module, "gain", module.sums()))
        self.down.register_load_state_dict_post_hook(self.clamp)

    def sums(self):
        return self.up.weight.detach().sum(0)

    @staticmethod
    def clamp(module, keys):
        module.weight.data.clamp_(-0.2, 0.2)

    def forward(self, x):
        return super().forward(x * self.gain)


class Doubling(Block):
    def __init__(self):
        super().__init__()
        before(self.up, lambda state, prefix: state.update({prefix + "weight": 2 * state[prefix + "weight"].t()}))


class Swapped(Block):
    """Its first version had the layers under each other's names."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 0) < 2:
            for old, new in (("up", "other"), ("down", "up"), ("other", "down")):
                rename(state, prefix, old, new)
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Transposed(Block):
    """Its code for loading undoes its code for saving."""

    def __init__(self):
        super().__init__()
        self._register_state_dict_hook(lambda module, state, prefix, metadata: self.flip(state, prefix))
        before(self, self.flip)

    def flip(self, state, prefix):
        state[prefix + "up.weight"] = state[prefix + "up.weight"].t()


class Copying(nn.Linear):
    """It loads by itself, and keeps a tensor that it was given."""

    def __init__(self):
        super().__init__(5, 5)
        self.first = torch.zeros(5)

    def _load_from_state_dict(self, state, prefix, *rest):
        self.weight.data.copy_(state[prefix + "weight"])
        self.bias.data.copy_(-state[prefix + "bias"])
        self.first = state[prefix + "weight"]

    def forward(self, x):
        return super().forward(x) + self.first.to(x.device).sum()


class Anchored(nn.Linear):
    """It keeps a tensor of the state dict once torch has loaded that."""

    def _load_from_state_dict(self, state, prefix, *rest):
        super()._load_from_state_dict(state, prefix, *rest)
        self.anchor = state[prefix + "weight"]


class Edited(Block):
    """Its hook edits through views, and makes a parameter."""

    def __init__(self):
        super().__init__()
        before(self, self.edit)

    @staticmethod
    def edit(state, prefix):
        state[prefix + "up.bias"][:2].zero_()
        state[prefix + "up.weight"].reshape(-1).clamp_(min=0)
        state[prefix + "down.weight"] = nn.Parameter(state[prefix + "down.weight"])


class Taught(Block):
    """One layer takes what the other has just loaded."""

    def __init__(self):
        super().__init__()
        before(self, lambda state, prefix: state.update({prefix + "down.weight": self.up.weight}))


class Listing(nn.Linear):
    """It lists its parameters, and reads the dict after torch has."""

    def _load_from_state_dict(self, state, prefix, *rest):
        for name, parameter in self.named_parameters():
            state[prefix + name] = state[prefix + name].reshape(parameter.shape) + parameter.numel() / 100
        super()._load_from_state_dict(state, prefix, *rest)
        self.bias.data.add_(state[prefix + "weight"].sum(0) + next(self.parameters()).detach()[1])


class Overriding(nn.Sequential):
    """Its `load_state_dict` drops the versions, forgives a key, and edits afterwards."""

    def load_state_dict(self, state):
        result = super().load_state_dict({key: each for key, each in state.items() if key != "0.up.bias"}, strict=False)
        self[1].up.weight.data.mul_(2)
        self[0].down.bias.data.fill_(len(result.missing_keys))
        return result


class ByChildren(nn.Sequential):
    """Its state dict has the children in the other order."""

    def state_dict(self, *args, **kwargs):
        return {f"{1 - int(key[0])}{key[1:]}": each for key, each in super().state_dict(*args, **kwargs).items()}

    def load_state_dict(self, state):
        for number, child in enumerate(reversed(self)):
            child.load_state_dict({key[2:]: each for key, each in state.items() if key[0] == str(number)})


class IntoItsOwnDict(nn.Sequential):
    def load_state_dict(self, state):
        for key, own in self.state_dict().items():
            own.copy_(-state[key])


class Quantised(Block):
    def __init__(self):
        super().__init__()
        self.fake = torch.ao.quantization.default_per_channel_weight_fake_quant()

    def forward(self, x):
        return self.down(nn.functional.linear(x, self.fake(self.up.weight), self.up.bias))


def normed(norm):
    return lambda: nn.Sequential(norm(nn.Linear(5, 5)), nn.Tanh())


def batch_normed():
    return nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5))


def nested():
    return nn.Sequential(collections.OrderedDict(old=net(Block)))


def flattened():
    model = net(Block)
    before(model, lambda state, prefix: rename(state, prefix, "old.", ""))
    return model


class Flattening(nn.Sequential):
    def load_state_dict(self, state):
        return super().load_state_dict({key.removeprefix("old."): each for key, each in state.items()})


def forgiving():
    model = net(Block)
    model.register_load_state_dict_post_hook(lambda module, keys: keys.unexpected_keys.clear())
    return model


def tied():
    model = net(Swapped)
    model[1].up.weight = model[0].up.weight
    return model


def without_counters(state):
    return {key: value for key, value in state.items() if "num_batches" not in key}


def before_spectral_versions(state):
    old = {key: value for key, value in state.items() if not key.endswith("_v")}
    return old | {key.removesuffix("_orig"): value / 1.5 for key, value in state.items() if key.endswith("_orig")}


def of(block):
    return lambda: net(block)


#: What wrote the checkpoint, what loads it, and what happens to a file's state dict in between.
CASES = {
    "post-hooks": (of(Derived), of(Derived), None),
    "a changed value": (of(Doubling), of(Doubling), None),
    "an older version": (of(Block), of(Swapped), None),
    "the same version": (tied, tied, None),
    "no version": (of(Swapped), of(Swapped), dict),
    "edits through views": (of(Block), of(Edited), None),
    "paired hooks": (of(Transposed), of(Transposed), None),
    "its own copying": (of(Copying), of(Copying), None),
    "a live weight": (of(Taught), of(Taught), None),
    "listed parameters": (of(lambda: nn.Linear(5, 5)), of(lambda: Listing(5, 5)), None),
    "an override of load_state_dict": (of(Swapped), lambda: Overriding(Swapped(), Swapped()), None),
    "paired overrides": (*[lambda: ByChildren(Block(), Block())] * 2, None),
    "an override that copies": (of(Block), lambda: IntoItsOwnDict(Block(), Block()), None),
    "growing buffers": (of(Quantised), of(Quantised), None),
    "the root renames": (nested, flattened, None),
    "the root forgives": (lambda: nn.Sequential(Block(), Block(), Block()), forgiving, None),
    "wrappers": (of(Block), of(lambda: checkpoint_wrapper(Swapped())), None),
    "old batch norm": (of(batch_normed), of(batch_normed), without_counters),
    "spectral_norm": (of(normed(nn.utils.spectral_norm)), of(normed(nn.utils.spectral_norm)), None),
    "old spectral_norm": (*[of(normed(nn.utils.spectral_norm))] * 2, before_spectral_versions),
}
if hasattr(nn.utils.parametrizations, "weight_norm"):
    CASES["weight_norm"] = (of(normed(nn.utils.weight_norm)), of(normed(nn.utils.parametrizations.weight_norm)), None)


def inputs():
    return torch.randn(4, 5, generator=torch.Generator().manual_seed(3)).to(device())


def weights(model):
    return {key: value.detach().cpu().clone() for key, value in model.state_dict().items()}


def write(state, path):
    if rank() == 0:
        torch.save(state, path)
    dist.barrier()


def step(model, optimizer):
    model(inputs()).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


@on_ranks(2)
def test_a_load_gives_what_load_state_dict_gives(sharding_backend, kind, tmp_path):
    options = {"backend": sharding_backend, "parameters": kind}
    for number, (name, (old, new, change)) in enumerate(CASES.items()):
        source, saved = seeded(old).to(device()), ShardedModel(seeded(old), **options)
        source(inputs()), saved(inputs())
        state = (change or (lambda same: same))(source.state_dict())
        write(state, file := tmp_path / f"{number}.pt")
        saved.save(folder := tmp_path / f"save{number}")
        for path, by_init in ((file, False), (file, True), (folder, False), (folder, True))[: 2 if change else 4]:
            plain = seeded(new, 1).to(device())
            plain.load_state_dict(state)
            is_blank = by_init and "norm" not in name and "of load_state_dict" not in name  # those keep some values
            with parameters_on_meta() if is_blank else contextlib.nullcontext():
                module = seeded(new, 1)
            model = ShardedModel(module, init=path if by_init else None, **options)
            if not by_init:
                model.load(path)
            label = f"{name}, from {path.name}, init: {by_init}"
            torch.testing.assert_close(weights(model), weights(plain), msg=lambda text, at=label: f"{at}: {text}")
            torch.testing.assert_close(model(inputs()), plain(inputs()), msg=label)


@on_ranks(2)
def test_load_state_dict_runs_the_same_code(kind):
    for name in ("post-hooks", "listed parameters", "an override of load_state_dict", "an override that copies"):
        old, new, _ = CASES[name]
        (plain := seeded(new, 1).to(device())).load_state_dict(state := seeded(old).to(device()).state_dict())
        for is_direct in False, True:
            model = ShardedModel(seeded(new, 1), parameters=kind)
            (model.module if is_direct else model).load_state_dict(state)
            torch.testing.assert_close(weights(model), weights(plain), msg=name)
            torch.testing.assert_close(model(inputs()), plain(inputs()), msg=name)


@on_ranks(2)
def test_a_tensor_that_a_module_keeps_does_not_follow_the_weight(tmp_path):
    state = seeded(lambda: nn.Linear(5, 5)).state_dict()
    write(state, tmp_path / "file.pt")
    model = ShardedModel(module := Anchored(5, 5), init=tmp_path / "file.pt")
    step(model, torch.optim.SGD(model.parameters(), 0.1))
    torch.testing.assert_close(module.anchor.cpu(), state["weight"])


@pytest.mark.skipif("fsdp2" not in BACKENDS, reason="needs FSDP2")
@on_ranks(2)
def test_init_within_fully_shard(tmp_path):
    from anyshard.dropin.fsdp2 import fully_shard

    for name in ("post-hooks", "an older version", "paired hooks"):
        old, new, _ = CASES[name]
        ShardedModel(seeded(old)).save(tmp_path)
        plain = seeded(new, 1).to(device())
        plain.load_state_dict(seeded(old).state_dict())
        model = seeded(new, 1).to(device())
        for block in model:
            fully_shard(block)
        fully_shard(model, init=tmp_path)
        torch.testing.assert_close(model(inputs()), plain(inputs()), msg=name)
    for each in (model, plain):  # a new dtype shards afresh, and must not load again
        step(each, torch.optim.SGD(each.parameters(), 0.1))
        each.double()
    torch.testing.assert_close(model(inputs().double()), plain(inputs().double()), rtol=1e-5, atol=1e-5)


@on_ranks(2)
def test_renamed_weights_are_read_in_ranges_and_keep_their_state(sharding_backend, kind, tmp_path):
    options = {"backend": sharding_backend, "parameters": kind}
    for old, new in ((of(Block), of(Swapped)), (nested, lambda: Flattening(Block(), Block())), (nested, flattened)):
        saved = ShardedModel(seeded(old), **options)
        step(saved, optimizer := torch.optim.Adam(saved.parameters(), 0.1))
        saved.save(tmp_path, optimizer=optimizer)
        model, read, counts = ShardedModel(seeded(new, 1), **options), StoredTensor.read, []
        StoredTensor.read = lambda self, start, stop, f=read, to=counts: to.append(stop - start) or f(self, start, stop)
        model.load(tmp_path)
        StoredTensor.read = read
        assert sum(counts) == 60
        model.load(tmp_path, optimizer=(resumed := torch.optim.Adam(model.parameters(), 0.1)))
        for each in (optimizer, resumed):  # the next step then depends on the state alone
            for parameter in each.param_groups[0]["params"]:
                parameter.grad = torch.zeros_like(parameter)
            each.step()
        plain = seeded(new)
        plain.load_state_dict(saved.state_dict())
        torch.testing.assert_close(weights(model), weights(plain))

    def merge(state, prefix):
        state.update({key.replace("old.", ""): state.pop(key) + 1 for key in list(state)})

    before(module := seeded(of(Block)), merge)
    model = ShardedModel(module, **options)
    with unchanged_after(model, "matches no saved group"):
        model.load(tmp_path, optimizer=torch.optim.Adam(model.parameters()))


@contextlib.contextmanager
def unchanged_after(model, message):
    then, output = weights(model), model(inputs()).detach()
    with pytest.raises(ShardingError, match=message):
        yield
    torch.testing.assert_close(weights(model), then, rtol=0, atol=0)
    torch.testing.assert_close(model(inputs()), output)
    step(model, torch.optim.SGD(model.parameters(), 0.1))


@on_ranks(2)
def test_a_failed_load_changes_nothing(sharding_backend, kind, tmp_path):
    def build():
        return ShardedModel(seeded(of(Derived), 1), backend=sharding_backend, parameters=kind)

    def fail(*arguments):
        if rank() == 1:
            raise KeyError("no luck")

    ShardedModel(seeded(of(Derived)), backend=sharding_backend).save(tmp_path / "save")
    for add in (
        lambda model: before(model[1].up, fail),
        lambda model: before(model[1].up, lambda *arguments: (fail(), model[0].sums().tolist())),
        lambda model: model[1].register_load_state_dict_post_hook(fail),
    ):
        add((model := build()).module)
        with unchanged_after(model, "On rank 1.*KeyError: 'no luck'"):
            model.load(tmp_path / "save")

    before((model := build()).module[1].up, lambda state, prefix: state[prefix + "bias"].add_(rank()))
    with unchanged_after(model, "different values for a weight"):
        model.load(tmp_path / "save")
    before((model := build()).module[1], lambda state, prefix: rename(state, prefix, "down.bias", "down.bios"))
    with unchanged_after(model, "another model. It lacks '1.down.bias'.*It has '1.down.bios'"):
        model.load(tmp_path / "save")

    if rank() == 0:
        (file,) = shutil.copytree(tmp_path / "save", tmp_path / "damaged").glob("*rank1.safetensors")
        file.write_bytes(file.read_bytes()[:-4] + b"oops")
    dist.barrier()
    with unchanged_after(model := build(), "is damaged"):
        model.load(tmp_path / "damaged")


@on_ranks(2)
def test_converting_changes_nothing_of_how_a_checkpoint_loads(tmp_path):
    def loaded(block, path):
        return weights(ShardedModel(seeded(of(block), 1), init=path))

    ShardedModel(seeded(of(Swapped))).save(tmp_path / "current")
    write(dict(seeded(of(Swapped)).state_dict()), tmp_path / "old.pt")
    write(dict(seeded(of(Transposed)).state_dict()), tmp_path / "hooked.pt")
    for block, source, target in (
        (Swapped, "current", "a.pt"),
        (Swapped, "old.pt", "b"),
        (Transposed, "hooked.pt", "c"),
    ):
        if rank() == 0:
            cli("convert", tmp_path / source, tmp_path / target, "--to", "pt" if "." in target else "anyshard")
        dist.barrier()
        torch.testing.assert_close(loaded(block, tmp_path / target), loaded(block, tmp_path / source))


@on_ranks(2)
def test_our_saves_never_look_old_or_incomplete(sharding_backend, tmp_path):
    saved = ShardedModel(seeded(of(Swapped)), backend=sharding_backend)
    saved.save(tmp_path / "earlier")
    assert json.loads((tmp_path / "earlier/anyshard.json").read_text())["version"] == 1
    dist.barrier()
    if rank() == 0:  # as before saves had versions
        manifest = read_manifest(tmp_path / "earlier")
        assert manifest.pop("modules")["versions"]["0"] == {"version": 2}
        (tmp_path / "earlier/anyshard.json").write_bytes(index.seal(manifest))
    dist.barrier()
    model = ShardedModel(seeded(of(Swapped), 1), backend=sharding_backend, init=tmp_path / "earlier")
    torch.testing.assert_close(weights(model), weights(saved))

    def frozen(seed):
        module = seeded(of(Block), seed)
        module[0].up.requires_grad_(False)
        before(module[0].up, lambda state, prefix: state.setdefault(prefix + "bias", torch.zeros(5)))
        return ShardedModel(module, backend=sharding_backend)

    saved, model = frozen(0), frozen(1)
    saved.save(tmp_path / "trained", trained_only=True)
    expected = weights(saved) | {key: value for key, value in weights(model).items() if key.startswith("0.up")}
    model.load(tmp_path / "trained")
    torch.testing.assert_close(weights(model), expected)
