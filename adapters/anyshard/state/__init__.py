"""What a rank holds of a model, and reading or writing it whole. It knows nothing of forward or backward.

Checkpoints, training helpers, verification, views and drop-ins use only the names here.
"""

from anyshard.state.build import LISTENERS, Prepared, broadcast_buffers
from anyshard.state.deferred import can_defer, defer
from anyshard.state.dtensors import unwrap_dtensor
from anyshard.state.gather_hooks import unwrap_blanks
from anyshard.state.global_parameter import drop_gradients, params_of_one_model, replace_gradient
from anyshard.state.global_weight import weight_of
from anyshard.state.inner import without_inner_models
from anyshard.state.normalised import normalising_hooks
from anyshard.state.optimizer import STAMP, WHOLE_STATE, as_global, has_shape, part_of, split_entries
from anyshard.state.packed import move_to, packed_modules, param_behind, separate_copy, set_payload, whole_copy
from anyshard.state.param import ShardedParam, find_param, param_of
from anyshard.state.parking import Convert
from anyshard.state.releasing import release
from anyshard.state.sharded import (
    FOLLOWS_FSDP2,
    STAND_IN,
    FlatGroup,
    ShardedState,
    in_form,
    parameters_by_name,
    parameters_of,
    shard_what_waits,
    sharded_state_of,
    sharded_states_among,
    sharded_states_in,
    state_of_param,
)
from anyshard.state.skeleton import skeleton_of
from anyshard.state.tables import ParameterTable
from anyshard.state.uninitialised import is_uninitialised, mark_uninitialised
from anyshard.state.view import Form, State, View
from anyshard.versions.subclasses import read_grad

__all__ = [
    "FOLLOWS_FSDP2",
    "LISTENERS",
    "STAMP",
    "STAND_IN",
    "WHOLE_STATE",
    "Convert",
    "FlatGroup",
    "Form",
    "ParameterTable",
    "Prepared",
    "ShardedParam",
    "ShardedState",
    "State",
    "View",
    "as_global",
    "broadcast_buffers",
    "can_defer",
    "defer",
    "drop_gradients",
    "find_param",
    "has_shape",
    "in_form",
    "is_uninitialised",
    "mark_uninitialised",
    "move_to",
    "normalising_hooks",
    "packed_modules",
    "param_behind",
    "param_of",
    "parameters_by_name",
    "parameters_of",
    "params_of_one_model",
    "part_of",
    "read_grad",
    "release",
    "replace_gradient",
    "separate_copy",
    "set_payload",
    "shard_what_waits",
    "sharded_state_of",
    "sharded_states_among",
    "sharded_states_in",
    "skeleton_of",
    "split_entries",
    "state_of_param",
    "unwrap_blanks",
    "unwrap_dtensor",
    "weight_of",
    "whole_copy",
    "without_inner_models",
]  # fmt: skip
