"""The yardstick for global parameters: the same script under real DistributedDataParallel, on the same ranks."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import anyshard
from anyshard.versions.subclasses import is_dtensor
from parity import Net, assert_close, seeded, token_loss
from ranks import device, rank


def ddp(module, **options):
    return DistributedDataParallel(module.to(device()))


def sharding(backend, **given):
    return lambda module, **options: anyshard.shard(module, backend=backend, **given, **options)


@torch.no_grad()
def plain(value):
    """With every tensor copied to an ordinary one on the CPU, by way of Python's numbers."""
    if is_dtensor(value):
        value = value.full_tensor()
    if isinstance(value, torch.Tensor):
        return torch.tensor(value.tolist(), dtype=value.dtype).reshape(value.shape)
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, (list, tuple)) else value


class Job:
    """A model, its optimizer and the usual loop. A script uses it in the same way on DDP and on anyshard."""

    def __init__(self, wrap, make=Net, **options):
        self.wrap, self.model = wrap, wrap(seeded(make), **options)
        self.module, self.steps = self.model.module, 0
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.5, weight_decay=0.01)
        torch.manual_seed(1)

    def loss(self):
        return token_loss(self.model, self.steps, rank())

    def train(self, steps=2, penalty=None, before_step=None, after_step=None):
        """Returns what the two functions gave."""
        seen = []
        for _ in range(steps):
            self.optimizer.zero_grad()
            loss = self.loss()
            (loss if penalty is None else loss + penalty()).backward()
            seen += [plain(before_step())] if before_step else []
            self.optimizer.step()
            self.steps += 1
            seen += [plain(after_step())] if after_step else []
        return seen


def outcome(script, wrap, **options):
    job = Job(wrap, **options)
    result = plain(script(job))
    dist.barrier()
    job.train(1)
    return {"result": result, "weights": plain(job.module.state_dict())}


def assert_same(actual, expected, tolerance, name):
    if isinstance(expected, dict):
        assert list(actual) == list(expected), name
        for key in expected:
            assert_same(actual[key], expected[key], tolerance, f"{name}[{key!r}]")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), name
        for index, pair in enumerate(zip(actual, expected)):
            assert_same(*pair, tolerance, f"{name}[{index}]")
    elif isinstance(expected, (torch.Tensor, float)):
        assert_close(actual, expected, tolerance, name)
    else:
        assert actual == expected, name


def assert_as_under_ddp(script, backend, tolerance=1e-5, options=None, **job):
    expected = outcome(script, ddp, **job)
    assert_same(outcome(script, sharding(backend, **(options or {})), **job), expected, tolerance, script.__name__)
