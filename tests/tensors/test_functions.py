"""A few hundred torch functions on global tensors of odd shapes, beside plain ones."""

import itertools
import warnings

import pytest
import torch
from torch import nn

import anyshard
from parity import TORCH
from ranks import device, on_ranks, rank
from under_ddp import assert_same, plain

UNARY = """abs acos asin atan ceil cos cosh erf erfc exp exp2 expm1 floor frac lgamma log log10
log1p log2 neg reciprocal relu round rsqrt sgn sigmoid sign sin sinh sqrt square tan tanh trunc
nan_to_num logit tril triu zero""".split()  # noqa: SIM905
BINARY = """add sub mul div true_divide floor_divide pow atan2 copysign fmod remainder hypot xlogy
eq ne lt le gt ge logical_and logical_or logical_xor copy""".split()  # noqa: SIM905
READING = """sum mean prod max min amax amin norm std var median argmax argmin any all count_nonzero
nonzero unique clone isfinite isnan isinf signbit flatten ravel squeeze contiguous double half
bfloat16 long bool argsort fliplr flipud cpu nansum nanmean msort""".split()  # noqa: SIM905
BY_DIMENSION = """sum mean prod amax amin std var argmax cumsum cumprod softmax log_softmax
logsumexp sort max min unbind unsqueeze any""".split()  # noqa: SIM905
VIEWS = [
    *("a[1]", "a[:, 1:]", "a[..., ::2]", "a[None]", "a[-1, -1]", "a.view(-1)", "a.view(-1)[3:8]", "a.transpose(0, 1)"),
    *("a.transpose(0, 1)[1:, 0]", "a.reshape(len(a), -1)", "a.narrow(0, 1, 1)", "a.select(1, 0)", "a.diagonal()"),
    *(
        "a.chunk(2)[1]",
        "a.split(1, 1)[0]",
        "a.unbind()[0]",
        "a.detach()",
        "a.data",
        "a.flatten(1).T",
        "a.movedim(0, -1)",
    ),
    *("a.unfold(0, 2, 2)", "torch.atleast_3d(a)", "a.view_as(b)", "next(iter(a))", "torch.vsplit(a, [1])[1]"),
]
EDITS = ["mul_(2)", "zero_()", "normal_()", "fill_(3)", "add_(torch.ones(()))"]
OTHERS = [
    *("a + 1", "2 - a", "a * b", "1 / a", "a**2", "2**a", "a // 0.3", "a % 0.3", "-a", "abs(a)", "(a > 0) & (b < 0)"),
    *(
        "~(a > b)",
        "a + x",
        "x * a",
        "a + x[0]",
        "a - c",
        "a.lerp(b, 0.3)",
        "a.lerp_(c, 0.3)",
        "a.add_(x[0])",
        "a.mul_(c)",
    ),
    *(
        "a.addcmul_(b, x, value=2)",
        "a.addcdiv(b, a)",
        "a.clamp(-0.5, 0.5)",
        "a.clamp_(min=b)",
        "torch.where(a > 0, a, b)",
    ),
    *(
        "torch.where(a > 0)",
        "torch.maximum(a, b)",
        "torch.max(a, b)",
        "torch.add(a, b, out=b)",
        "torch.mul(x, 2, out=a)",
    ),
    *("a.masked_fill(b > 0, 1.0)", "a.masked_fill_(x > 0, 2.0)", "a[b > 0]", "a[[1, 0]]", "x[a > 0]", "a.flip(0)"),
    *("a.__setitem__(b > 0, 0.0)", "a.__setitem__(0, b[1])", "x.__setitem__(0, a[1])", "x.copy_(a)", "a.__iadd__(b)"),
    *("a.norm(1)", "a.norm(3)", "a.norm(float('inf'))", "a.norm(0)", "a.norm(dim=0)", "torch.linalg.norm(a)"),
    *("torch.linalg.vector_norm(a, 1)", "(a > 0).sum()", "(a > 9).any()", "a.sum(dtype=torch.float64)", "a.topk(1)"),
    *(
        "torch.cat([a, b])",
        "torch.stack([a, x])",
        "a.flatten(1) @ b.flatten(1).T",
        "torch.einsum('i...,i...->i', a, b)",
    ),
    *("torch.dot(a.view(-1), b.view(-1))", "torch.linalg.svdvals(a)", "torch.equal(a, a.clone())", "torch.dist(a, b)"),
    *(
        "torch.allclose(a, b)",
        "F.normalize(a, dim=1)",
        "F.dropout(a)",
        "F.dropout(a, inplace=True)",
        "F.pad(a, (1, 1))",
    ),
    *("F.relu(a, inplace=True)", "F.mse_loss(a, x)", "F.cosine_similarity(a, b)", "F.layer_norm(a, a.shape[1:])"),
    *("torch.zeros_like(a)", "torch.full_like(a, 2)", "torch.ones_like(a, dtype=torch.int32)", "torch.randn_like(a)"),
    *("a.new_ones(2)", "x.type_as(a)", "x.expand_as(a)", "a.to(x.double())", "a.type(torch.float64)", "a.tolist()"),
    *("a.uniform_()", "a.bernoulli_(0.5)", "nn.init.kaiming_normal_(a)", "nn.init.uniform_(a)", "nn.init.ones_(a)"),
    *(
        "a.index_fill_(0, i, 1.0)",
        "a.index_add_(0, i, b[:1])",
        "a.index_select(0, i)",
        "a.renorm_(2, 0, 0.5)",
        "a.roll(1)",
    ),
    *("a.transpose(0, 1).reshape(-1).zero_()", "a.repeat_interleave(2, 0)", "a.quantile(0.3)", "float(a.view(-1)[2])"),
    *("torch._foreach_add([a, b], 1)", "torch._foreach_mul_([a, b], [b, x])", "torch._foreach_norm([a, b, x])"),
    *("torch._foreach_add_([a, x], [c, b], alpha=2)", "torch._foreach_zero_([a, x])", "torch._foreach_sqrt([a.abs()])"),
    *("torch.tensor(a.tolist())", "torch.as_tensor(a) * 2", "a.clone().add_(b).mul_(a)", "a.cpu().numpy().tolist()"),
]
EXPRESSIONS = [
    *(f"a.{name}_()" for name in UNARY),
    *(f"torch.{name}(a)" for name in UNARY if name != "zero"),
    *(f"a.{name}_({other})" for name in BINARY for other in ("b", "x")),
    *(f"torch.{name}(a, b)" for name in BINARY if name != "copy"),
    *(f"a.{name}()" for name in READING if hasattr(torch.Tensor, name)),
    *(f"a.{name}(1)" for name in BY_DIMENSION),
    *VIEWS,
    *(f"{view}.{edit}" for view, edit in zip(VIEWS * 2, itertools.cycle(EDITS + EDITS[:1]))),
    *OTHERS,
]
DIFFERENTIABLE = [
    *("a.square().sum()", "(a * b).mean()", "a.norm()", "a.abs().sum()", "a.norm(1)", "(a - c).norm(3)", "a.amax()"),
    *("(a * x).sum()", "a[1].exp().sum()", "a.view(-1).sigmoid().mean()", "a.transpose(0, 1).cos()[0].sum()"),
    *("(a * 2).add_(b).tanh().sum()", "a.chunk(2)[0].square().sum()", "a.double().square().sum().float()"),
    *("F.mse_loss(a, b)", "(a.detach() * b).sum()"),
    "torch.autograd.grad(a.pow(3).sum(), a, create_graph=True)[0].square().sum()",
]
DIFFERENTIABLE += ["torch.stack(torch._foreach_mul([a, b], 2)).std()"] * (TORCH >= (2, 1))
SHAPES = [(5, 7), (2, 3, 3)]


def operands(shape, shards):
    """`a` and `b` are split alike, `c` is split otherwise, and `x` is plain."""
    torch.manual_seed(0)
    modules = [nn.ParameterList([nn.Parameter(torch.randn(each))]) for each in (shape, shape)]
    modules.append(nn.ParameterList([nn.Parameter(torch.randn(each)) for each in ((11,), shape)]))
    modules = [anyshard.shard(each, backend="fsdp1").module if shards else each.to(device()) for each in modules]
    return [each[-1] for each in modules]


def evaluate(expression, parameters, differentiates=False):
    torch.manual_seed(1)
    values = [torch.randn(parameters[0].shape).to(device()) for _ in range(4)]
    for parameter, value in zip(parameters, values):
        parameter.data.copy_(value)
        parameter.grad = None
    names = {**dict(zip("abc", parameters)), "x": values[3], "i": torch.tensor([1], device=device())}
    with torch.set_grad_enabled(differentiates), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = eval(expression, {"torch": torch, "nn": nn, "F": nn.functional, **names})
        if differentiates:
            result.backward()
    return plain([result, names["x"], parameters, [each.grad for each in parameters], torch.rand(())])


def compare(expressions, shape, is_mine=True, differentiates=False):
    sharded, expected = operands(shape, True), operands(shape, False)
    for expression in expressions if is_mine else ():
        results = (evaluate(expression, each, differentiates) for each in (sharded, expected))
        assert_same(*map(without_nans, results), 1e-5, expression)


def without_nans(value):
    if isinstance(value, list):
        return [without_nans(item) for item in value]
    return value.nan_to_num(-7.0) if torch.is_tensor(value) and value.is_floating_point() else value


def test_the_sweep_is_wide():
    assert len(set(EXPRESSIONS)) > 350


@pytest.mark.parametrize("shape", [pytest.param(SHAPES[0], marks=pytest.mark.core), *SHAPES[1:]], ids=str)
@on_ranks(3)
def test_on_all_ranks(shape):
    compare(EXPRESSIONS[:: 1 if shape == SHAPES[0] else 3], shape)


@on_ranks(3)
def test_on_one_rank():
    compare(EXPRESSIONS, SHAPES[1], is_mine=rank() == 1)


@pytest.mark.core
@on_ranks(3)
def test_gradients():
    compare(DIFFERENTIABLE, SHAPES[0], differentiates=True)
