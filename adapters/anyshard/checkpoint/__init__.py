"""Between the files of `formats/` and a live model: saving, loading and state dicts."""
