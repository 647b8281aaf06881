"""Makes torch's own checkpoint functions right on a sharded model."""

import functools

from anyshard.dropin.interop.torch_api import fsdp1, saving, state_dicts
from anyshard.patching import Patches
from anyshard.versions import dcp


@functools.cache
def patch_checkpoint_functions() -> None:
    patches = Patches()
    patches.after_import("torch.distributed.fsdp", functools.partial(fsdp1.patch, patches))
    if dcp.HAS_STATE_DICT_API:
        patches.after_import("torch.distributed.checkpoint", functools.partial(saving.patch, patches))
        patches.after_import("torch.distributed.checkpoint.state_dict", functools.partial(state_dicts.patch, patches))
