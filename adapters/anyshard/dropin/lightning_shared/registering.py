"""Each of Lightning's packages has its own copy of every class, and so needs its own of ours."""

from __future__ import annotations

import importlib
from typing import Any

from anyshard.dropin.lightning_shared.fabric import ForFabric
from anyshard.dropin.lightning_shared.teardown import keep_shards_in_place
from anyshard.dropin.lightning_shared.trainer import ForTrainer
from anyshard.patching import require_names


def trainer_strategy(package: str, home: str) -> Any:
    require_names(importlib.import_module(f"{package}.strategies").DDPStrategy, "_setup_model")
    keep_shards_in_place()
    return _register(ForTrainer, "TrainerStrategy", package, "StrategyRegistry", home)


def fabric_strategy(package: str, home: str) -> Any:
    return _register(ForFabric, "FabricStrategy", package, "STRATEGY_REGISTRY", home)


def _register(ours: type, name: str, package: str, registry: str, home: str) -> Any:
    strategies = importlib.import_module(f"{package}.strategies")
    stock = strategies.DDPStrategy
    members = {"__module__": home, "__doc__": ours.__doc__, "_package": importlib.import_module(package)}
    strategy = type(stock)(name, (ours, stock), members)
    getattr(strategies, registry).register("anyshard", strategy, description="DDP's results, sharded", override=True)
    return strategy
