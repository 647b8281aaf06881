"""Loads a transformers model straight into shards, and keeps a trainer's checkpoints sharded."""

from anyshard.dropin.transformers.checkpoints import ShardedCheckpoints
from anyshard.dropin.transformers.loading import from_pretrained

__all__ = ["ShardedCheckpoints", "from_pretrained"]
