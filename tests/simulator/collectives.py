"""c10d's operators for CUDA tensors. Each gathers every rank's input on the host, and works out its own output."""

import torch

from . import streams
from .boxing import finished_work, name_of_reduction
from .communicator import Communicator, on_host

OPERATORS = []


def _mean(stacked, dim):
    """NCCL sums integers, and then divides them as C does."""
    if stacked.is_floating_point() or stacked.is_complex():
        return stacked.mean(dim)
    return stacked.sum(dim).div(len(stacked), rounding_mode="trunc")


_REDUCTIONS = {"SUM": torch.sum, "AVG": _mean, "MAX": torch.amax, "MIN": torch.amin, "PRODUCT": torch.prod}


def _operator(function):
    OPERATORS.append(function)
    return function


def _joined(tensors):
    return torch.cat([on_host(tensor).reshape(-1) for tensor in tensors])


def _exchange(team, name, inputs, outputs, detail="", sent=None):
    """A row of each rank's inputs. `sent` is for a rank that has none."""
    team.launch(name, inputs, outputs)
    flat = _joined(inputs or outputs) if sent is None else sent
    team.agree(f"{name} of {len(flat)} {flat.dtype} {detail}")
    return team.gather(flat)


def _reduced(team, name, op, inputs, outputs, detail=""):
    kind = name_of_reduction(op)
    if kind == "PREMUL_SUM":
        _, factor = team.call.reduction.__getstate__()
        return (factor * _exchange(team, name, inputs, outputs, f"{kind} {detail}")).sum(0)
    if kind not in _REDUCTIONS:
        raise ValueError(f"Cannot use ReduceOp.{kind} with the simulated NCCL")
    return _REDUCTIONS[kind](_exchange(team, name, inputs, outputs, f"{kind} {detail}"), 0)


def _fill(outputs, values):
    for tensor, part in zip(outputs, values.reshape(-1).split([tensor.numel() for tensor in outputs])):
        on_host(tensor).copy_(part.view(tensor.shape))


def _require_one_type(inputs, outputs):
    if len({tensor.dtype for tensor in (*inputs, *outputs)}) > 1:
        raise TypeError("output tensor must have the same type as input tensor")


@_operator
def allreduce_(tensors, group, op, *rest):
    _fill(tensors, _reduced(Communicator(group), "all_reduce", op, tensors, tensors))
    return tensors, finished_work(tensors)


@_operator
def allreduce_coalesced_(tensors, group, op, *rest):
    return allreduce_(tensors, group, op)[1]


@_operator
def reduce_(tensors, group, op, root, *rest):
    team = Communicator(group)
    outputs = tensors if team.rank == root else []
    total = _reduced(team, "reduce", op, tensors, outputs, f"to {root}")
    if outputs:
        _fill(outputs, total)
    return finished_work(tensors)


@_operator
def broadcast_(tensors, group, root, *rest):
    team = Communicator(group)
    inputs, outputs = (tensors, []) if team.rank == root else ([], tensors)
    _fill(tensors, _exchange(team, "broadcast", inputs, outputs, f"from {root}")[root])
    return tensors, finished_work(tensors)


@_operator
def allgather_(outputs, inputs, group, *rest):
    _require_one_type(inputs, outputs[0])
    _fill(outputs[0], _exchange(Communicator(group), "all_gather", inputs, outputs[0]))
    return outputs, finished_work(outputs[0])


@_operator
def _allgather_base_(output, input, group, *rest):
    return output, allgather_([[output]], [input], group)[1]


@_operator
def allgather_into_tensor_coalesced_(outputs, inputs, group, *rest):
    for output, input in zip(outputs, inputs):
        _allgather_base_(output, input, group)
    return finished_work(outputs)


@_operator
def reduce_scatter_(outputs, inputs, group, op, *rest):
    _require_one_type(inputs[0], outputs)
    team = Communicator(group)
    total = _reduced(team, "reduce_scatter", op, inputs[0], outputs)
    _fill(outputs, total.view(team.size, outputs[0].numel())[team.rank])
    return outputs, finished_work(outputs)


@_operator
def _reduce_scatter_base_(output, input, group, op, *rest):
    return output, reduce_scatter_([output], [[input]], group, op)[1]


@_operator
def reduce_scatter_tensor_coalesced_(outputs, inputs, group, op, *rest):
    for output, input in zip(outputs, inputs):
        _reduce_scatter_base_(output, input, group, op)
    return finished_work(outputs)


@_operator
def gather_(outputs, inputs, group, root, *rest):
    team = Communicator(group)
    mine = outputs[0] if team.rank == root else []
    rows = _exchange(team, "gather", inputs, mine, f"to {root}")
    if mine:
        _fill(mine, rows)
    return finished_work(mine)


@_operator
def scatter_(outputs, inputs, group, root, *rest):
    team = Communicator(group)
    mine = inputs[0] if team.rank == root else []
    rows = _exchange(team, "scatter", mine, outputs, f"from {root}", _joined(mine or outputs * team.size))
    _fill(outputs, rows[root].view(team.size, outputs[0].numel())[team.rank])
    return outputs, finished_work(outputs)


@_operator
def alltoall_base_(output, input, group, output_sizes, input_sizes, *rest):
    team = Communicator(group)
    team.launch("all_to_all", [input], [output])
    team.agree(f"all_to_all of {input.dtype}")
    team.gloo.alltoall_base(on_host(output), on_host(input), output_sizes, input_sizes).wait()
    return finished_work([output])


@_operator
def send(tensors, group, peer, tag):
    team = Communicator(group)
    team.launch("send", tensors, [])
    team.call.transfer = team.gloo.send([on_host(tensor).clone() for tensor in tensors], peer, 0)  # NCCL has no tags
    return finished_work(tensors)


@_operator
def recv_(tensors, group, peer, tag):
    team = Communicator(group)
    team.launch("recv", [], tensors)
    team.call.transfer = team.gloo.recv([on_host(tensor) for tensor in tensors], peer, 0)
    return finished_work(tensors)


@_operator
def barrier(tensor, group, *rest):
    _exchange(Communicator(group), "barrier", [torch.zeros(1, device="cuda")], [])
    streams.current_stream().synchronize()
    return finished_work([])
