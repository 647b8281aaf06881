"""Makes torch's own checkpoint functions right on a sharded model."""

import functools

from torch import nn

from anyshard.checkpoint.statedict import load_without_assigning
from anyshard.dropin.interop.torch_api import fsdp1, saving, state_dicts
from anyshard.patching import Patches
from anyshard.versions import dcp


@functools.cache
def patch_checkpoint_functions() -> None:
    patches = Patches()
    patches.wrap(nn.Module, "_load_from_state_dict", load_without_assigning)
    patches.after_import("torch.distributed.fsdp", functools.partial(fsdp1.patch, patches))
    if dcp.HAS_STATE_DICT_API:
        patches.after_import("torch.distributed.checkpoint", functools.partial(saving.patch, patches))
        patches.after_import("torch.distributed.checkpoint.state_dict", functools.partial(state_dicts.patch, patches))
