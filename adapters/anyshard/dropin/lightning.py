"""Strategies for the `lightning` package. Importing this registers both as "anyshard"."""

from anyshard.dropin.lightning_shared.registering import fabric_strategy, trainer_strategy

TrainerStrategy = trainer_strategy("lightning.pytorch", __name__)
FabricStrategy = fabric_strategy("lightning.fabric", __name__)

__all__ = ["FabricStrategy", "TrainerStrategy"]
