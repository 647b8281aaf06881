"""`corenet-train`, with what its spawned ranks need first. They import this file, so a prelude would not do."""

import os
import sys
import types

import torch

# CoreNet imports these for other kinds of data, and torchtext has no release for this torch.
for name in "torchaudio", "torchtext", "torchtext.transforms":
    sys.modules[name] = types.ModuleType(name)
sys.modules["torchtext.transforms"].CLIPTokenizer = None
os.environ["PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION"] = "python"  # the native one crashes beside the simulator
# Its small ViTs all have dropout, and a checkpoint has no random state.
torch.nn.Dropout.forward = lambda self, given: given
torch.manual_seed(0)  # CoreNet seeds only the process that spawns

if __name__ == "__main__":
    from corenet.cli.main_train import main_worker

    main_worker()
