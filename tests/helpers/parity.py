"""The yardstick: the unsharded model in one process, on all ranks' batches, with a mean loss."""

import torch
from torch import nn

from anyshard import ShardedModel
from anyshard.versions.storages import storage_of
from anyshard.versions.subclasses import as_plain_tensors
from ranks import device, from_all, rank, world

TORCH = tuple(int(part) for part in torch.__version__.split(".")[:2])
# From the release, not from what is installed: a missing extra must fail.
SHARDING_BACKENDS = ["fairscale", "fsdp1", *(["fsdp2"] if TORCH >= (2, 4) else [])]
BACKENDS = [*SHARDING_BACKENDS, "ddp"]
WIDTH, VOCABULARY = 7, 11


class Block(nn.Module):
    def __init__(self, hidden=5):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).sigmoid())


class Net(nn.Module):
    """Odd sizes, so that padding and empty pieces occur. It has a tie and a buffer."""

    def __init__(self, block=Block, depth=3):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.randn(VOCABULARY))
        nn.init.normal_(self.embed.weight, std=0.3)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x).float() + self.shift


def generator_for(step, index):
    return torch.Generator().manual_seed(1000 * step + index)


def tokens(step=0, index=0):
    return torch.randint(VOCABULARY, (4, 3), generator=generator_for(step, index)).to(device())


def vectors(step=0, index=0, shape=(4, WIDTH)):
    return torch.randn(shape, generator=generator_for(step, index)).to(device())


def token_loss(model, step, index):
    batch = tokens(step, index)
    return nn.functional.cross_entropy(model(batch).flatten(0, 1), batch.roll(1).flatten())


def vector_loss(model, step, index):
    return model(vectors(step, index)).float().square().mean()


def seeded(make, seed=0):
    torch.manual_seed(seed)
    return make()


def pair(make=Net, **options):
    """The sharded model and its plain twin. Each rank seeds differently, so rank 0's weights must be broadcast."""
    return ShardedModel(seeded(make, rank()), **options), seeded(make).to(device())


def local_pair(make=Net, **options):
    return pair(make, parameters="local", **options)


def held(model):
    """The elements of its parameters that this rank stores."""
    return sum(param.shard.numel() for param in model._sharded.params)


def sgd(model):
    """Unlike Adam, it shows a wrong gradient scale. Decay shows a zero gradient in place of none."""
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, weight_decay=0.01)


def backward_both(model, plain, step=0, loss=token_loss):
    loss(model, step, rank()).backward()
    for index in range(world()):
        (loss(plain, step, index) / world()).backward()


def assert_close(actual, expected, tolerance=1e-5, name=""):
    torch.testing.assert_close(
        actual, expected, atol=tolerance, rtol=tolerance, check_device=False, msg=lambda text: f"{name}: {text}"
    )


def assert_same_gradients(model, plain, tolerance=1e-5):
    """Joins the ranks' pieces by hand. Global gradients are whole on each, so each rank's is a copy to compare."""
    mine = {name: piece.grad for name, piece in model.named_parameters()}
    # As lists, since unpickling tensors would take a quarter of the suite's time.
    everyone = from_all({name: None if part is None else part.flatten().tolist() for name, part in mine.items()})
    for name, parameter in plain.named_parameters():
        parts = [gradients[name] for gradients in everyone]
        if parameter.grad is None:
            assert all(part is None for part in parts), f"{name} should have no gradient"
            continue
        assert all(part is not None for part in parts), f"{name} has no gradient"
        expected = parameter.grad.to_dense() if parameter.grad.is_sparse else parameter.grad
        copies = torch.cat([torch.tensor(part, dtype=mine[name].dtype) for part in parts]).view(-1, *parameter.shape)
        assert len(copies) >= 1
        for copy in copies:
            assert_close(copy, expected, tolerance, name)


def assert_same_weights(model, plain, tolerance=1e-5, with_buffers=True):
    state, expected = model.state_dict(), plain.state_dict()
    assert list(state) == list(expected)
    for name in expected.keys() - (() if with_buffers else dict(plain.named_buffers())):
        assert_close(state[name], expected[name], tolerance, name)


def train_both(model, plain, loss=token_loss, steps=range(2), optimizers=None, tolerance=1e-5, with_buffers=True):
    optimizers = optimizers or (sgd(model), sgd(plain))
    for step in steps:
        backward_both(model, plain, step, loss)
        assert_same_gradients(model, plain, tolerance)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
    assert_same_weights(model, plain, tolerance, with_buffers)


def gathered_bytes(model):
    """The memory that whole weights take right now, read from their storages."""
    with as_plain_tensors():  # or a freed weight would stand for its global parameter
        storages = [storage_of(param.unsharded) for param in model._sharded.params if param.is_split]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def count_calls(model, method):
    """A list that grows by the bucket's label whenever the real backend is asked to `method`."""
    calls = []
    for bucket in model._runtime.handles:

        def counted(*args, real=getattr(bucket.holder, method), label=bucket.label):  # noqa: B008
            calls.append(label)
            return real(*args)

        setattr(bucket.holder, method, counted)
    return calls
