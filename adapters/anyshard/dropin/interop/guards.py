"""The changes to other packages that every sharded model needs."""

from anyshard.dropin.interop.bitsandbytes import keep_packed_layouts
from anyshard.dropin.interop.late_adapters import refuse_late_adapters
from anyshard.dropin.interop.other_wrappers import guard_other_wrappers
from anyshard.dropin.interop.torch_api import patch_checkpoint_functions


def guard_other_libraries() -> None:
    guard_other_wrappers()
    refuse_late_adapters()
    patch_checkpoint_functions()
    keep_packed_layouts()
