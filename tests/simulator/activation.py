"""Puts the simulated GPU in place around `import torch`, in this process and in those that it starts."""

import importlib.machinery
import os
import sys

GPUS = "ANYSHARD_SIMULATED_GPUS"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def environment(gpus):
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    if _STARTUP not in paths:  # or it would move ahead of verify's sitecustomize, and hide that from spawned ranks
        paths.insert(0, _STARTUP)
    return {GPUS: str(gpus), "PYTHONPATH": os.pathsep.join(paths)}


def is_active():
    return _TorchFinder in sys.meta_path


def activate(gpus):
    if "torch" in sys.modules:
        raise RuntimeError("torch looks for CUDA only once, so activate the simulated GPU before importing torch.")
    os.environ.update(environment(gpus))
    if not is_active():
        sys.meta_path.insert(0, _TorchFinder)


class _TorchFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _LOADERS else None
        if spec is not None:
            spec.loader = _LOADERS[name](name, spec.origin)
        return spec


class _TorchLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        from . import native

        native.shim.set_device_count(int(os.environ[GPUS]))
        super().exec_module(module)
        from . import cuda, cudnn, nccl, reporting

        reporting.fail_at_exit()
        native.start()
        cuda.install()
        cudnn.install()
        nccl.install()


class _TraceRulesLoader(importlib.machinery.SourceFileLoader):
    """torch.compile must not trace our Python, which stands for a driver's C."""

    def exec_module(self, module):
        super().exec_module(module)
        if hasattr(module, "SKIP_DIRS"):
            module.SKIP_DIRS.append(os.path.dirname(__file__) + os.sep)
            module._recompile_re()


_LOADERS = {
    "torch": _TorchLoader,
    "torch._dynamo.trace_rules": _TraceRulesLoader,
    "torch._dynamo.skipfiles": _TraceRulesLoader,  # its name up to torch 2.2
}
