"""Turns other libraries' arguments into `ShardConfig` options. What is not theirs passes through and wins."""
