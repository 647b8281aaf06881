"""Every patch of another package goes through one helper, and is in the docs."""

import ast
import importlib
import multiprocessing.spawn
import signal
import sys
from pathlib import Path

import pytest
import torch

import anyshard
from anyshard import patching
from anyshard.cli import run
from anyshard.dropin import ddp, fairscale, fsdp1
from anyshard.plan.meta import parameters_on_meta
from anyshard.versions import exchanges, groups
from parity import SHARDING_BACKENDS, TORCH, pair, train_both
from patch_tables import assert_table_is_true
from ranks import on_gpu, rank, run_on_ranks

SOURCE = Path(anyshard.__file__).parent
MUTATORS = {"append", "extend", "insert", "remove", "pop", "clear", "update", "setdefault"}
#: Public settings of the process, and what Python itself does to run a script or import a file.
NO_PATCHES = {
    "cli/program.py": {"sys.argv", "sys.path[0]"},
    "cli/factory.py": {"sys.path.insert", "sys.modules[name]"},
    "ranks/connection.py": {"gc.callbacks.append"},
    "ranks/shared_gpu.py": {"os.environ.update"},
    "verification/parcel.py": {"sys.modules[name]"},
    "verification/scripts/startup/sitecustomize.py": {"sys.modules.pop", "sys.modules.setdefault", "sys.path[:]"},
    "verification/ranks.py": {"sys.stdout", "torch.backends.cuda.matmul.allow_tf32", "torch.backends.cudnn.allow_tf32"},
}


def exercise(folder):
    """Does each thing that the first table names."""
    for backend in SHARDING_BACKENDS:
        train_both(*pair(backend=backend, offload=True), steps=[0])
    model = anyshard.shard(torch.nn.Linear(2, 2))
    if TORCH >= (2, 1):
        alone, _ = torch.distributed.new_subgroups(1)
        groups.split(alone, [[rank()]], torch.device("cpu"), f"rank{rank()}")
    model.save(folder / "save")
    overriding = torch.nn.Linear(2, 2)
    overriding.load_state_dict = lambda state: torch.nn.Module.load_state_dict(overriding, state)
    anyshard.shard(overriding, init=folder / "save")
    signal.signal(signal.SIGUSR1, lambda *_: None)
    model(torch.ones(2))
    signal.raise_signal(signal.SIGUSR1)
    with parameters_on_meta():
        assert torch.nn.Linear(1, 1).weight.is_meta
    importlib.import_module("anyshard.dropin.lightning_shared.empty").building_empty()
    fairscale.install()
    fairscale.FullyShardedDataParallel(torch.nn.Linear(2, 2))
    ddp.install()
    if TORCH >= (2, 1):
        importlib.import_module("torch.distributed._composable.replicate")
    fsdp1.install()
    fsdp1.FullyShardedDataParallel(torch.nn.Linear(2, 2))
    if TORCH >= (2, 2):
        importlib.import_module("torch.distributed.checkpoint.state_dict").get_model_state_dict(model)
    if TORCH >= (2, 8):
        dcp = importlib.import_module("torch.distributed.checkpoint")
        dcp.async_save(model.state_dict(), checkpoint_id=folder).result()
    if TORCH >= (2, 4):
        (fsdp2 := importlib.import_module("anyshard.dropin.fsdp2")).install()
        fsdp2.fully_shard(torch.nn.Linear(2, 2))
        importlib.import_module("anyshard.runtime.conversions").patch()
        exchanges.listen(model)
        exchanges.stop_listening(model)
    patching.Patches().after_import("not_imported_yet", print)
    run._install_in_spawned_processes({}, Path())
    run.defer_moves(is_asked=False)
    run._run_relaunches_alike(run.Program("train.py", False, Path("train.py")), [])
    assert "anyshard" in multiprocessing.spawn.get_preparation_data("name")
    return patching.MADE


@pytest.mark.skipif(on_gpu(), reason="most rows are for a model on the CPU")
def test_the_first_table_is_true(tmp_path):
    assert_table_is_true("torch, fairscale and Python", run_on_ranks(2, exercise, tmp_path)[0])


def patched_by_a_default_model(backend):
    for name in "fsdp", "checkpoint", "checkpoint.state_dict":
        importlib.import_module(f"torch.distributed.{name}")
    patching.MADE.discard("torch.nn.modules.module.Module.register_parameter")  # from an earlier test's `plan`
    train_both(*pair(backend=backend), steps=[0])
    return sorted(patching.MADE)


@pytest.mark.skipif(TORCH < (2, 8), reason="older releases have fewer supported ways")
@pytest.mark.parametrize("name", [*SHARDING_BACKENDS, "ddp"])
def test_a_default_model_patches_at_most_25_names(name):
    made = run_on_ranks(2, patched_by_a_default_model, name)[0]
    made = [each for each in made if each.startswith("torch.")]
    assert "torch.Tensor.data" in made and len(made) <= 25, " ".join(made)


def changes_to_other_packages(source):
    """Writes to whatever is reached from a foreign import, also through a variable, `vars` or `getattr`."""
    tree, foreign = ast.parse(source), set()

    def is_foreign(node, names):
        if isinstance(node, ast.Call):
            function = ast.unparse(node.func)
            if function in ("vars", "getattr", "private"):
                return is_foreign(node.args[0], names) or isinstance(node.args[0], ast.Constant)
            return function.endswith(("import_module", "sys.modules.get"))
        if isinstance(node, (ast.Attribute, ast.Subscript)):
            return is_foreign(node.value, names)
        return isinstance(node, ast.Name) and node.id in names

    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)) and not getattr(node, "module", "").startswith("anyshard"):
            foreign |= {alias.asname or alias.name.partition(".")[0] for alias in node.names}
    found = set()
    for scope in (node for node in ast.walk(tree) if isinstance(node, (ast.Module, ast.FunctionDef))):
        names = set(foreign)
        for node in () if scope is tree else ast.walk(scope):
            if isinstance(node, (ast.Assign, ast.NamedExpr)) and is_foreign(node.value, names):
                names |= {getattr(target, "id", None) for target in getattr(node, "targets", None) or [node.target]}
        for node in ast.walk(scope):
            if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
                if is_foreign(node, names) or getattr(node, "attr", None) == "__code__":
                    found.add(ast.unparse(node))
            elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("setattr", "delattr"):
                if is_foreign(node.args[0], names):
                    found.add(ast.unparse(node))
            elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) in MUTATORS:
                is_own_function = isinstance(node.func.value, ast.Name) and node.func.value.id in foreign
                if is_foreign(node.func, names) and not is_own_function:
                    found.add(ast.unparse(node.func))
    return found


def test_no_file_patches_around_the_helper():
    files = {path.relative_to(SOURCE).as_posix(): path for path in SOURCE.rglob("*.py") if path.name != "patching.py"}
    found = {name: changes_to_other_packages(path.read_text(encoding="utf-8")) for name, path in files.items()}
    assert {name: changes for name, changes in found.items() if changes} == NO_PATCHES


@pytest.mark.parametrize(
    "line",
    [
        "nn.Module.forward = x",
        "del nn.Module.forward",
        "setattr(nn, 'Linear', x)",
        "vars(nn)['Linear'] = x",
        "sys.meta_path.insert(0, x)",
        "module = sys.modules['torch']; module.load = x",
        "listed = getattr(sys.modules['torch'], 'types'); listed.append(x)",
        "private('torch.distributed.fsdp', 'CPUOffload').x = x",
        "x.__code__ = x",
    ],
)
def test_that_check_finds(line):
    assert changes_to_other_packages(f"import sys\nfrom torch import nn\ndef f(x):\n    {line}")


def test_undoing_leaves_everything_as_it_was():
    def state():
        return dict(vars(torch.nn.Linear)), torch.nn.init.calculate_gain("linear"), list(sys.meta_path)

    before, layer, imported_by_name = state(), torch.nn.Linear(1, 1), torch.nn.init.calculate_gain
    with pytest.MonkeyPatch.context() as notes, patching.Patches() as patches:
        notes.setattr(patching, "MADE", set())
        patches.set(torch.nn.Linear, "train", None)  # inherited
        patches.wrap(torch.nn.Linear, "extra_repr", lambda stock, self: stock(self).upper())
        patches.wrap(torch.nn.init, "calculate_gain", lambda stock, name: 2 * stock(name))
        patches.after_import("not_imported_yet", print)
        patches.add_package("torch.added")
        assert "BIAS" in layer.extra_repr() and imported_by_name("linear") == 2
    assert state() == before and "torch.added" not in sys.modules and not hasattr(torch, "added")


@pytest.mark.parametrize("owner", [torch.nn.Linear, torch.nn.init])
def test_a_patch_of_a_name_that_is_gone_says_so(owner):
    for patch in (patching.Patches().wrap, patching.Patches().prepend):
        with pytest.raises(anyshard.ShardingError, match=rf"{owner.__name__}\._renamed, which torch \d.* lacks"):
            patch(owner, "_renamed", print)
