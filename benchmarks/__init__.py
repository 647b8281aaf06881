"""A regular package, or the one of this name that fairscale installs would hide it."""
