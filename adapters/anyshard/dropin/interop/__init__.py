"""What other libraries do with a sharded model that they are handed. Each case either works or is an error."""
