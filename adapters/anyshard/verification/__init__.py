"""Compares training on each backend with training without anyshard."""
