"""Runs the plain module on sharded weights: when to gather, free and reduce."""
