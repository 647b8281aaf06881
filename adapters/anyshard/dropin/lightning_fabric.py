"""The strategy for the `lightning_fabric` package. Importing this registers it as "anyshard"."""

from anyshard.dropin.lightning_shared.registering import fabric_strategy

FabricStrategy = fabric_strategy("lightning_fabric", __name__)

__all__ = ["FabricStrategy"]
