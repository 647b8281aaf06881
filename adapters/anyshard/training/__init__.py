"""Optimizers, clipping, loss scaling, EMA and recomputation, written once on ranges."""
