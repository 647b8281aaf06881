"""Loads a transformers model straight into shards."""

from anyshard.dropin.transformers.loading import from_pretrained

__all__ = ["from_pretrained"]
