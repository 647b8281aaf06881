"""One rank of the demo on a GPU: finetune_gpt2.py, on a GPU that it shares with others if there are too few."""

import os
import sys

import finetune_gpt2

from anyshard.ranks import shared_gpu

if __name__ == "__main__":
    device = shared_gpu.take_gpu(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))
    sys.argv += ["--device", str(device)]
    finetune_gpt2.main()
