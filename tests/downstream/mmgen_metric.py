"""A metric for mmgeneration's evaluation hook. Those that it ships for the hook download an Inception network."""

import torch
from mmgen.core.evaluation.metrics import Metric
from mmgen.core.registry import METRICS


@METRICS.register_module()
class MeanDistance(Metric):
    name = "MeanDistance"

    def prepare(self):
        self.images = {"reals": [], "fakes": []}

    def feed_op(self, batch, mode):
        self.images[mode].append(batch)

    def summary(self):
        reals, fakes = (torch.cat(batches).mean(0) for batches in self.images.values())
        self._result_dict = {"fid": torch.dist(reals, fakes).item()}  # a key for which the hook keeps the best

    def clear(self):
        self.images["fakes"], self.num_fake_feeded = [], 0
