"""Code to run before a script that is written for FSDP2, so that its stock run can be compared with ours."""

#: The simulated GPU has no generator that a DTensor could offset.
PLAIN_DRAWS = """
import torch.distributed.tensor._dispatch as draws, torch.distributed.tensor._random as generators
draws.is_rng_supported_mesh = generators.is_rng_supported_mesh = lambda mesh: False
"""
#: For scripts that leave some weights whatever their memory held.
ZEROS_FOR_EMPTY = """
import torch
torch.nn.Module.to_empty = lambda self, device, recurse=True: self._apply(
    lambda each: torch.zeros_like(each, device=device), recurse
)
"""
#: FSDP2 draws initial weights shard by shard, and so leaves the generator elsewhere than a plain model does.
SEEDED_DATA = """
import os, torch
start = torch.utils.data.DataLoader.__iter__
torch.utils.data.DataLoader.__iter__ = lambda self: torch.manual_seed(int(os.environ["RANK"])) and start(self)
"""
