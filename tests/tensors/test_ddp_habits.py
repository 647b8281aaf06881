"""Code that was written for DDP. Each script runs on every rank."""

import copy
import functools
import io
import threading

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from parity import TORCH, VOCABULARY, WIDTH, Block, Net, seeded, tokens, vectors
from ranks import device, on_ranks, rank, world
from under_ddp import assert_as_under_ddp, plain

SCRIPTS = []


def script(function):
    SCRIPTS.append(function)
    return function


def gradients(job):
    return [p.grad for p in job.model.parameters()]


@script
def shapes(job):
    job.optimizer = torch.optim.SGD([{"params": [p], "lr": 1 / p.shape[-1]} for p in job.model.parameters()], lr=1)
    job.train()
    return [
        (p.numel(), tuple(p.shape), p.dim(), len(p), p.stride(), tuple(p.grad.size())) for p in job.model.parameters()
    ]


@script
def norms(job):
    def look():
        by_hand = sum(p.grad.data.norm(2).item() ** 2 for p in job.model.parameters()) ** 0.5
        layers = {
            n: (p.norm(), p.grad.abs().max(), p.detach().std(), p.grad.mean()) for n, p in job.module.named_parameters()
        }
        total = nn.utils.get_total_norm(gradients(job)) if TORCH >= (2, 6) else None
        return by_hand, layers, total, torch.cat([g.flatten() for g in gradients(job)]).norm()

    return job.train(before_step=look)


@script
def clipping(job):
    parameters = list(job.model.parameters())

    def by_hand():
        for p in parameters:
            p.grad.mul_(min(1, 0.01 / float(p.grad.norm())))

    return [
        job.train(before_step=lambda: nn.utils.clip_grad_norm_(parameters, 0.05)),
        job.train(before_step=lambda: nn.utils.clip_grad_norm_(parameters, 0.01, "inf")),
        job.train(before_step=lambda: nn.utils.clip_grad_value_(parameters, 0.01)),
        job.train(before_step=by_hand),
    ]


@script
def initialisers(job):
    first, second, third = job.module.blocks
    first.up.reset_parameters()
    nn.init.xavier_uniform_(first.down.weight)
    second.up.weight.data.normal_(0, 0.3)
    nn.init.orthogonal_(second.down.weight)
    nn.init.trunc_normal_(third.up.weight, std=0.2)
    nn.init.eye_(third.down.weight)
    job.model.apply(lambda m: nn.init.constant_(m.bias, 0.1) if isinstance(m, nn.Linear) else None)
    return torch.rand(2)


@script
def edits(job):
    table, up = job.module.embed.weight, job.module.blocks[1].up

    def edit_gradients():
        table.grad[:3] = 0
        up.weight.grad.t()[2].mul_(3)
        up.bias.grad = up.bias.grad * torch.arange(5, device=device())
        job.module.blocks[0].up.weight.grad.data = job.module.blocks[0].up.weight.grad.data.sign()
        job.module.blocks[2].norm.bias.grad = None

    def edit_weights():
        with torch.no_grad():
            table.copy_(F.normalize(table, dim=1))
            up.weight[:, 1] += 0.1
            up.weight.masked_fill_(up.weight.abs() < up.weight.abs().median(), 0)
        up.weight.data.view(-1)[::4].zero_()
        up.bias.data.clamp_(-0.1, 0.1)
        job.module.head.bias.data[torch.tensor([1, 4])] = 0.5

    job.train(before_step=edit_gradients, after_step=edit_weights)


@script
def swapping_data(job):
    parameters = list(job.model.parameters())
    averages, backups = [p.detach() * 0.5 for p in parameters], [p.data for p in parameters]
    for swapped in (averages, backups, averages):
        for p, tensor in zip(parameters, swapped):
            p.data = tensor
        job.train(1)
    for tensor in averages:
        tensor.mul_(2)
    vector = nn.utils.parameters_to_vector(parameters)
    nn.utils.vector_to_parameters(vector.detach() * 0.5, parameters)
    return backups


@script
def sharing_memory(job):
    parameters, up = list(job.model.parameters()), job.module.blocks[0].up
    teachers = [seeded(Net).to(device()), job.wrap(seeded(Net, 2)).module, copy.deepcopy(job.module)]
    for teacher in teachers:
        teacher.blocks[1].up.weight.data = job.module.blocks[1].up.weight.data
    flat_weights, flat_gradients = torch.zeros(12, device=device()), torch.zeros(35, device=device())
    up.bias.data = flat_weights[2:7]
    job.train(after_step=lambda: flat_weights.add_(0.1))
    up.weight.grad = flat_gradients.view(5, WIDTH)
    job.loss().backward()
    up.weight.data.view(torch.int32).bitwise_and_(0x7FFFFFFF)
    for _ in range(2):
        for ours, theirs in zip(parameters, teachers[2].parameters()):
            ours.data, theirs.data = theirs.data, ours.data
    square = up.weight.detach()[:, :5].abs().t_().unsqueeze_(0)
    return (
        [each.blocks[1].up.weight for each in teachers],
        flat_weights,
        flat_gradients,
        square,
        up.bias._grad,
        torch.tensor(up.bias),
    )


@script
def passing_weights_round_a_ring(job):
    weight = job.module.blocks[0].up.weight
    received = torch.zeros_like(weight)
    receiving = dist.irecv(received, (rank() - 1) % world()) if device().type == "cpu" else None
    if receiving is not None:
        dist.isend(weight.data * rank(), (rank() + 1) % world()).wait()
        receiving.wait()
    return received


@script
def calling_the_process_group_itself(job):
    group, weight = dist.group.WORLD, job.module.blocks[0].up.weight
    summed, sent, received = weight.data * (rank() + 1), weight.data * rank(), torch.zeros_like(weight)
    group.allreduce([summed]).wait()
    group.allreduce([weight.data]).get_future().wait()[0].div_(2 * world())
    group.allreduce([summed], dist.ReduceOp.MAX).wait()
    gathered = [torch.zeros_like(weight) for _ in range(world())]
    group.allgather([gathered], [sent]).wait()
    shared = [weight.data * rank(), weight.data + rank(), weight.data - rank()]
    dist._broadcast_coalesced(group, shared, 1, 1)  # C++ has several under way at once
    if device().type == "cpu":
        receiving = group.recv([received], (rank() - 1) % world(), 0)
        group.send([sent], (rank() + 1) % world(), 0).wait()
        receiving.wait()
    job.train()
    return summed, gathered, shared, received


@script
def a_copy_under_real_ddp(job):
    student = nn.parallel.DistributedDataParallel(copy.deepcopy(job.module))
    student(tokens(0, rank())).square().mean().backward()
    return [p.grad for p in student.parameters()]


@script
def penalties(job):
    parameters, up = list(job.model.parameters()), job.module.blocks[0].up.weight
    start = [p.detach().clone() for p in parameters]
    for penalty in (
        lambda: 0.01 * (rank() + 1) * sum(p.pow(2).sum() for p in parameters),
        lambda: 0.01 * sum(p.abs().mean() + torch.norm(p) + p.view(-1).norm(1) for p in parameters),
        lambda: 0.1 * sum(((p - old) ** 2).sum() for p, old in zip(parameters, start)),
        lambda: (up @ up.t() - torch.eye(5, device=device())).square().sum() + up[rank()].sum() + (up * 2).max(),
        lambda: (up * rank()).square().sum(),
    ):
        job.train(penalty=penalty)


@script
def weights_outside_the_model(job):
    class Halved(torch.autograd.Function):
        forward = staticmethod(lambda ctx, weight: weight / 2)
        backward = staticmethod(lambda ctx, gradient: gradient / 2)

    weight, up = job.module.head.weight, job.module.blocks[1].up.weight
    job.train(penalty=lambda: F.linear(vectors(job.steps, rank()), weight).square().mean())
    job.train(penalty=lambda: (vectors(0, rank()) @ Halved.apply(up).t()).mean() + Halved.apply(up * 3).square().sum())


@script
def gradients_by_autograd(job):
    parameters = list(job.module.parameters())
    loss = F.cross_entropy(job.module(tokens(0, rank())).flatten(0, 1), tokens(1, rank()).flatten())
    own = torch.autograd.grad(loss, parameters)
    for p, gradient in zip(parameters, own):
        p.grad = gradient
    for p in parameters:
        dist.all_reduce(p.grad)
        p.grad /= world()
    job.optimizer.step()
    return own


@script
def averages(job):
    into_plain, copied = seeded(Net).to(device()), copy.deepcopy(job.module)
    sharded = job.wrap(seeded(Net, 3), units=[nn.LayerNorm]).module
    swa = torch.optim.swa_utils.AveragedModel(job.model)
    for average, p in zip(into_plain.parameters(), job.model.parameters()):
        average.data = p.data.clone()

    def update():
        for average, p in zip(into_plain.parameters(), job.model.parameters()):
            average.data = 0.9 * average.data + 0.1 * p.data
        for average, new in zip(copied.state_dict().values(), job.module.state_dict().values()):
            average.copy_(0.5 * average + 0.5 * new)
        for average, p in zip(sharded.parameters(), job.model.parameters()):
            average.data.mul_(0.7).add_(p.data, alpha=0.3)
        swa.update_parameters(job.model)

    job.train(3, after_step=update)
    with torch.no_grad():
        return [(each(tokens(0, rank())), list(each.parameters())) for each in (into_plain, copied, sharded, swa)]


@script
def a_copy_as_reference_and_as_a_student(job):
    reference, student = copy.deepcopy(job.module).requires_grad_(False), copy.deepcopy(job.module)
    batch = tokens(5, rank())
    job.loss = lambda: (job.model(batch) - reference(batch) * 0.5).square().mean()
    job.train()
    optimizer = torch.optim.SGD(student.parameters(), lr=0.1)
    student(batch).square().mean().backward()
    optimizer.step()
    return reference.state_dict(), student.state_dict(), job.wrap(copy.deepcopy(job.module))(batch).detach()


@script
def state_dicts(job):
    job.optimizer = torch.optim.Adam(job.model.parameters(), lr=0.01, eps=1e-2)
    job.train()
    torch.save({"model": job.module.state_dict(), "optimizer": job.optimizer.state_dict()}, file := io.BytesIO())
    kept = copy.deepcopy(job.module.state_dict())
    job.train()
    assert b"anyshard" not in file.getvalue()
    saved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    assert saved["model"]["embed.weight"].data_ptr() == saved["model"]["head.weight"].data_ptr()
    job.module.load_state_dict(saved["model"])
    job.optimizer.load_state_dict(saved["optimizer"])
    job.module.state_dict()["head.bias"].add_(1)
    job.optimizer.state_dict()["state"][0]["exp_avg"][:2] = 0
    job.train()
    return kept, job.optimizer.state_dict()["state"], [type(value).__name__ for value in saved["model"].values()]


@script
def memory_and_text(job):
    weight = job.module.blocks[0].up.weight
    if device().type == "cpu":
        weight.data.numpy()[1, 2] = 5
    torch.save(job.module, file := io.BytesIO())
    return (
        float(weight.detach().cpu().numpy().std()),
        str(weight.detach().cpu()),
        [row.sum() for row in weight],
        file.tell() > 0,
    )


@script
def hooks(job):
    up, seen = job.module.blocks[1].up, []
    mask = (torch.arange(5 * WIDTH, device=device()) % 3).view(5, WIDTH)
    handle = up.weight.register_hook(lambda gradient: seen.append(gradient.norm()) or gradient * mask)
    if TORCH >= (2, 1):
        job.module.head.bias.register_post_accumulate_grad_hook(lambda p: (p.grad.clamp_(-0.01, 0.02), None)[1])
    up.register_full_backward_hook(lambda layer, _, outputs: setattr(layer.weight, "seen", outputs[0].sum()))
    found = job.train(after_step=lambda: up.weight.seen)
    job.loss().backward()
    job.optimizer.step()
    handle.remove()
    return seen, found


@script
def a_gradient_that_a_hook_has_kept(job):
    if TORCH < (2, 1):
        return job.train()
    kept, seen = {}, []
    for weight in job.module.head.bias, job.module.blocks[1].up.weight:
        weight.register_post_accumulate_grad_hook(lambda p: kept.update({p: p.grad}))
    for _ in range(2):
        job.loss().backward()
        seen += [gradient.clone() for gradient in kept.values()]
    for gradient in kept.values():
        gradient.mul_(3)
    job.optimizer.step()
    return seen


@script
def hooks_that_keep_the_weight(job):
    up, kept = job.module.blocks[1].up, []
    names = {p: name for name, p in job.module.named_parameters()}
    handle = up.register_forward_hook(
        lambda layer, *_: kept.extend([names[layer.weight], layer.weight, layer.bias.detach()])
    )
    job.loss().backward()
    handle.remove()
    return kept, kept[1].norm().detach()


@script
def own_gradients_under_no_sync(job):
    parameters, seen = list(job.model.parameters()), []
    for keeps in (True, False):
        with job.model.no_sync():
            job.loss().backward()
        seen += plain(gradients(job))
        if not keeps:
            job.optimizer.zero_grad()
        job.loss().backward()
        job.optimizer.step()
    return seen, parameters


@script
def a_snapshot_that_a_thread_saves(job):
    job.train(1)
    snapshot, saved = copy.deepcopy(job.module.state_dict()), []
    thread = threading.Thread(target=lambda: saved.extend(plain(snapshot) for _ in range(3 * (rank() == 0))))
    thread.start()
    job.train(4)
    thread.join()
    return saved


@script
def a_hook_on_the_wrapper(job):
    job.model.register_forward_hook(lambda _, inputs, output: output * job.module.blocks[0].up.weight.detach().norm())


@script
def collectives_by_hand(job):
    def average_again():
        for p in job.model.parameters():
            dist.all_reduce(p.grad)
            p.grad /= world()

    def weigh_by_rank():
        for p in job.model.parameters():
            p.grad.mul_(rank() / 3)
        for work in [dist.all_reduce(p.grad, async_op=True) for p in job.model.parameters()]:
            work.wait()

    job.train(before_step=average_again)
    job.train(before_step=weigh_by_rank)
    if rank() == 0:
        job.module.load_state_dict(seeded(Net, 7).state_dict())
    with torch.no_grad():
        for p in (*job.module.parameters(), *job.module.buffers()):
            dist.broadcast(p, 0)
    everyones = [torch.empty(VOCABULARY, device=device()) for _ in range(world())]
    dist.all_gather(everyones, job.module.head.bias.data)
    return everyones


@script
def statistics_that_differ_by_rank(job):
    totals = [torch.zeros_like(p) for p in job.model.parameters()]

    def add():
        for total, p in zip(totals, job.model.parameters()):
            total.add_(p.grad.square(), alpha=rank())

    job.train(3, before_step=add)
    return totals


@script
def accumulation_and_freezing(job):
    with job.model.no_sync():
        job.loss().backward()
    job.loss().backward()
    job.loss().backward()
    earlier = gradients(job)
    job.optimizer.step()
    job.optimizer.zero_grad(set_to_none=False)
    job.loss().backward()
    job.model.zero_grad()
    job.train()
    return earlier


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.__name__)
@on_ranks(3)
def test_a_script_gives_what_it_gives_under_ddp(script, sharding_backend):
    assert_as_under_ddp(script, sharding_backend)


@pytest.mark.core
@on_ranks(3)
def test_on_every_backend(backend):
    for each in (clipping, edits, state_dicts, hooks):
        assert_as_under_ddp(each, backend)


@pytest.mark.parametrize(
    "options",
    [{"strategy": "hybrid", "shard_size": 2}, {"exclude": ["blocks.1"]}, {"activation_checkpointing": "full"}],
    ids=str,
)
@on_ranks(4)
def test_with_other_layouts(options):
    for each in (edits, penalties, averages):
        assert_as_under_ddp(each, "fsdp1", options=options)


class Expert(Block):
    def features(self, x):
        return self(x) @ self.up.weight.T + self.up.bias


class WithMethods(Net):
    def __init__(self):
        super().__init__(Expert)
        self.key = Block().requires_grad_(False)

    def forward(self, batch):
        for average, new in zip(self.key.parameters(), self.blocks[0].parameters()):
            average.data = 0.5 * average.data + 0.5 * new.data
        self.blocks[1].up.bias.data.clamp_(-0.1, 0.1)
        return super().forward(batch) + self.key(self.embed(batch)).mean()

    def hadamard(self):
        return sum((p * p).mean() for p in self.parameters())

    def load_balancing_loss(self, batch):
        return self.blocks[1].features(self.embed(batch)).square().mean()

    def reset_head(self):
        self.head.reset_parameters()


@on_ranks(3)
def test_any_method_works_with_no_option(sharding_backend):
    def methods(job):
        job.module.reset_head()
        job.train(penalty=lambda: job.module.hadamard() + job.module.load_balancing_loss(tokens(7, rank())))
        job.train(penalty=lambda: job.module.blocks[2].features(vectors(0, rank())).mean())

    assert_as_under_ddp(methods, sharding_backend, make=WithMethods)


@on_ranks(3)
def test_a_hook_from_before_wrapping_still_runs_and_can_be_removed():
    handles = []

    def make():
        net = Net()
        handles.append(net.head.bias.register_hook(functools.partial(torch.mul, 3)))
        return net

    def train(job):
        seen = job.train(before_step=lambda: job.module.head.bias.grad)
        handles.pop().remove()
        return plain(seen)

    assert_as_under_ddp(train, "fsdp1", make=make)
