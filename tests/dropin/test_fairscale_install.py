"""Unedited fairscale code. It imports inside functions, so that one text runs on fairscale and on the drop-ins."""

import functools
import importlib
import sys

import pytest
import torch
from torch import nn

from anyshard import ShardedModel, ShardingError
from anyshard.dropin import fairscale as dropin
from dropin.support import real_fairscale, text, text_loss, tiny
from parity import SHARDING_BACKENDS, Block, Net, assert_close, seeded, sgd, train_both
from ranks import device, on_ranks, rank

#: What each of the initializers excludes from wrapping. None wraps only the root.
INITIALIZERS = {
    "root": None,
    "default": "default",
    "containers": {nn.ModuleList, nn.ModuleDict},
    "dicts": {nn.ModuleDict},
}
LAYER = 1000  # an encoder layer has a little more, and each embedding less


def initialize(model, excluded, min_num_params):
    from fairscale.nn.data_parallel.fully_sharded_data_parallel import FullyShardedDataParallel
    from fairscale.nn.wrap.auto_wrap import auto_wrap, default_auto_wrap_policy, enable_wrap

    options = {"mixed_precision": False, "flatten_parameters": True, "compute_device": device()}
    options.update(disable_reshard_on_root=True, reshard_after_forward=True)
    options.update(move_grads_to_cpu=False, move_params_to_cpu=False)
    if excluded is not None:
        classes = default_auto_wrap_policy.EXCLUDE_WRAP_MODULES if excluded == "default" else excluded
        policy = functools.partial(
            default_auto_wrap_policy, module_is_root=True, min_num_params=min_num_params, exclude_wrap_modules=classes
        )
        with enable_wrap(wrapper_cls=FullyShardedDataParallel, auto_wrap_policy=policy, **options):
            model = auto_wrap(model)
    model = FullyShardedDataParallel(model, **options)
    assert "FullyShardedDataParallel" in str(model)
    assert isinstance(model, FullyShardedDataParallel)
    return model.to(device())


def train(model):
    optimizer, losses = sgd(model), []
    for step in range(2):
        losses.append(text_loss(model, step, rank()))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return losses, dict(model.state_dict())


def wraps_in(model):
    found = (name for name, module in model.named_modules() if type(module).__name__ == "FullyShardedDataParallel")
    return [name.replace("_fsdp_wrapped_module._fpw_module", "").replace("..", ".").strip(".") for name in found]


@pytest.mark.parametrize("initializer", INITIALIZERS)
@on_ranks(2)
def test_the_initializers_train_bart_as_real_fairscale_does(initializer):
    with real_fairscale():
        real = initialize(tiny("bart").to(device()), INITIALIZERS[initializer], float(LAYER))
        wanted = train(real)
    assert len(wraps_in(real)) == (1 if initializer == "root" else 5)
    for backend in SHARDING_BACKENDS:
        dropin.install(backend)
        model = initialize(tiny("bart"), INITIALIZERS[initializer], float(LAYER))
        assert (model.backend, wraps_in(model)) == (backend, wraps_in(real))
        assert_close(train(model), wanted)


@pytest.mark.parametrize(
    ("size", "wrapped"),
    [(1500, "model.encoder.layers"), (250, "model.shared"), (7000, "")],
    ids=["a ModuleList", "tied embeddings", "the root twice"],
)
@on_ranks(2)
def test_wraps_that_break_fairscale_give_the_plain_result(size, wrapped):
    dropin.install()
    model = initialize(tiny("bart"), INITIALIZERS["dicts"], size)
    assert wrapped in wraps_in(model)
    train_both(model, tiny("bart").to(device()), text_loss)


@on_ranks(2)
def test_a_wrapped_bart_generates_and_saves(tmp_path):
    dropin.install()
    model, plain = initialize(tiny("bart"), "default", LAYER), tiny("bart").to(device())
    assert torch.equal(*(each.generate(text(0, rank()), max_new_tokens=2 + rank()) for each in (model, plain)))
    model.save_pretrained(tmp_path)
    assert_close(type(plain).from_pretrained(tmp_path).state_dict(), plain.state_dict(), 0)


@on_ranks(2)
def test_the_rest_of_fairscale_and_our_backend_keep_the_real_classes():
    real = importlib.import_module("fairscale.nn").FullyShardedDataParallel
    dropin.install("fairscale", exclude=["blocks.1"])
    from fairscale.nn import FullyShardedDataParallel
    from fairscale.nn.misc import FlattenParamsWrapper
    from fairscale.nn.model_parallel import get_model_parallel_world_size, initialize_model_parallel
    from fairscale.optim import OSS
    from fairscale.optim.grad_scaler import ShardedGradScaler

    assert (FullyShardedDataParallel, ShardedGradScaler) == (dropin.FullyShardedDataParallel, dropin.ShardedGradScaler)
    model = FullyShardedDataParallel(seeded(lambda: Net(lambda: FullyShardedDataParallel(Block()))))
    assert isinstance(model.module, FlattenParamsWrapper)
    train_both(model, seeded(Net).to(device()))
    assert model.blocks[1].up.weight.shape == (5, 7)
    assert type(ShardedModel(Block(), backend="fairscale")._runtime.handles[0].holder.wrapper) is real
    assert "fairscale.experimental" not in sys.modules
    late = importlib.import_module("fairscale.experimental.nn.sync_batchnorm")
    assert late.is_checkpointing() is False  # the drop-in of that name refuses
    assert importlib.import_module("fairscale.nn").FullyShardedDataParallel is dropin.FullyShardedDataParallel
    initialize_model_parallel(2)
    assert get_model_parallel_world_size() == 2
    layer = nn.Linear(1, 1).to(device())
    before, optimizer = layer.bias.item(), OSS(layer.parameters(), lr=1.0)
    layer(torch.ones(1, device=device())).sum().backward()
    optimizer.step()
    assert layer.bias.item() != before
    dropin.uninstall()
    assert importlib.import_module("fairscale.nn").FullyShardedDataParallel is real
    assert "fairscale.utils" not in sys.modules


@on_ranks(1)
def test_install_works_without_fairscale():
    class HidesFairscale:
        """Wraps the finder of one folder."""

        def __init__(self, finder):
            self.find_spec = lambda name, target=None: None if name == "fairscale" else finder.find_spec(name, target)

    for entry, finder in list(sys.path_importer_cache.items()):
        if finder is not None:
            sys.path_importer_cache[entry] = HidesFairscale(finder)
    for name in [name for name in sys.modules if name.partition(".")[0] == "fairscale"]:
        del sys.modules[name]
    with pytest.raises(ShardingError, match="fairscale is not installed"):
        dropin.install("fairscale")
    dropin.install("fsdp1")
    import fairscale
    from fairscale.nn.data_parallel import FullyShardedDataParallel
    from fairscale.nn.misc.checkpoint_activations import checkpoint_wrapper
    from fairscale.utils.testing import DummyProcessGroup

    assert fairscale.__version__ >= "0.4.0"
    assert fairscale.nn.wrap is dropin.wrap
    model = FullyShardedDataParallel(checkpoint_wrapper(seeded(Net)), DummyProcessGroup(rank=0, size=1))
    train_both(model, seeded(Net).to(device()))
    with pytest.raises(ImportError):
        from fairscale.optim import OSS  # noqa: F401
    with pytest.raises(ShardingError, match="fairscale is not installed"):
        ShardedModel(Block(), backend="fairscale")
    dropin.uninstall()
    assert importlib.util.find_spec("fairscale") is None
