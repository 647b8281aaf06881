"""torch's DistributedDataParallel, sharded on any backend."""

from anyshard.dropin.pytorch.data_parallel import INSTALLATION, DistributedDataParallel

install, uninstall = INSTALLATION.install, INSTALLATION.uninstall

__all__ = ["DistributedDataParallel", "install", "uninstall"]
