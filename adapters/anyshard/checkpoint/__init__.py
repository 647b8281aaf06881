"""Our checkpoint format, and moving state between it and a live model."""
