"""The strategy for the `pytorch_lightning` package. Importing this registers it as "anyshard"."""

from anyshard.dropin.lightning_shared.registering import trainer_strategy

TrainerStrategy = trainer_strategy("pytorch_lightning", __name__)

__all__ = ["TrainerStrategy"]
