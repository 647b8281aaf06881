"""Scripts to copy. It is a package so that the tests find it before another project's `examples`."""
