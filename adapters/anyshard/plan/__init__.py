"""Module and config in, units and flat buffers out. No process group is needed, and no weights."""
