"""The compatibility matrix: its definition, its runner and the recorded results."""
