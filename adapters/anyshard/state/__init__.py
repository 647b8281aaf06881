"""What a rank holds of a model, and reading or writing it whole. It knows nothing of forward or backward.

Checkpoints, training helpers, verification and drop-ins use only the names here.
"""

from anyshard.state.build import LISTENERS, Prepared, broadcast_buffers
from anyshard.state.global_parameter import replace_gradient
from anyshard.state.loan import Averages, Loan
from anyshard.state.local import LocalParameter
from anyshard.state.optimizer import (
    STAMP,
    WHOLE_STATE,
    as_global,
    cut_state,
    gather_states,
    local_state_dict,
    make_state_global,
    outline_states,
    part_of_state,
    split_entries,
    whole_states,
)
from anyshard.state.param import ShardedParam, find_param, param_of
from anyshard.state.releasing import release
from anyshard.state.sharded import (
    STAND_IN,
    Form,
    ShardedState,
    in_form,
    parameters_of,
    shard_what_waits,
    sharded_state_of,
    sharded_states_among,
    sharded_states_in,
)
from anyshard.state.skeleton import skeleton_of
from anyshard.state.uninitialised import is_uninitialised, mark_uninitialised
from anyshard.versions.subclasses import read_grad

__all__ = [
    "LISTENERS", "STAMP", "STAND_IN", "WHOLE_STATE", "Averages", "Form", "Loan", "LocalParameter", "Prepared",
    "ShardedParam", "ShardedState",
    "as_global", "broadcast_buffers", "cut_state", "find_param", "gather_states", "in_form", "is_uninitialised",
    "local_state_dict", "make_state_global", "mark_uninitialised", "outline_states", "param_of", "parameters_of",
    "part_of_state", "read_grad", "release", "replace_gradient", "shard_what_waits", "sharded_state_of",
    "sharded_states_among", "sharded_states_in", "skeleton_of", "split_entries", "whole_states",
]  # fmt: skip
