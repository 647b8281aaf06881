"""What the stand-ins for torch's own wrappers are made of. Their names are in `ddp`, `fsdp1` and `fsdp2`."""
