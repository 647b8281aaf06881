"""`make gpu-check`: the core suite on NCCL and a benchmark, on one GPU, within a deadline and with no network."""
