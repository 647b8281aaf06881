"""The backends' declared support, in the form that the matrix records."""

import torch

from anyshard.backends.features import support_of
from anyshard.backends.registry import BUILT_IN


def declared(backend, feature):
    support = support_of(BUILT_IN[backend], feature)
    # So that releases that are refused for the same reason have the same words.
    reason = support.reason.replace(torch.__version__, "older")
    return f"{support.level.value}: {reason}" if reason else support.level.value
