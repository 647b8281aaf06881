"""Members of the real wrappers that their drop-ins lack or refuse. Code that reaches one stops with an error."""

from __future__ import annotations

import re

_GATHERED = "use summon_full_params() to see whole weights"
_PIECES = "use parameters(), which has a piece of each weight and no flat parameter"
_INNER = "drop it: anyshard does the gathering and reducing"
_PUBLIC = "use the public methods of FSDPModule"

#: By backend and repair. Only names that are unusual enough to be recognised on any object.
_MISSING = {
    "fairscale": {
        "edit the parameters' .grad after backward": "_post_backward_hook",
        "model.module.module is the plain module": "_fsdp_wrapped_module _fpw_module",
        "model.summon_full_params()": "_rebuild_full_params _use_full_params _full_param_padded",
        "drop it: weights are freed after a forward without gradients": "_free_full_params _use_fp32_param_shard",
        "model.parameters(), which are never merged": """_fp32_shard _fp16_shard flat_param flat_params flat_param_0
            _num_flatten_params _param_name_groups _get_shard""",
        "model.no_sync()": "_require_backward_grad_sync",
        _INNER: """_cast_buffers _cast_fp32_param_shards_to_fp16 _free_fp16_param_shard _init_param_attributes
            _post_backward_callback_queued _post_reduction_hook _pre_backward_hook_has_run _prep_grads_for_backward
            _queue_wait_for_post_backward _register_post_backward_hooks _register_pre_backward_hooks _set_is_root
            _setup_streams _shard_parameters_ _wait_for_post_backward _wait_for_previous_optim_step""",
    },
    "fsdp1": {
        _PIECES: """_flat_param _all_handles _fully_sharded_module_to_handle _local_shard _shard_param_infos _mp_shard
            _saved_grad_shard _unpadded_unsharded_size _fqns _param_infos""",
        _GATHERED: "_full_param_padded _unshard_params_ctx _use_unsharded_views _use_sharded_views",
        "use no_sync()": "_sync_gradients",
        "keep what was passed to the wrapper": "_ignored_modules _ignored_params _ignored_buffer_names _inter_node_pg",
        "pass the option reduce_dtype": "register_comm_hook _comm_hook _comm_hook_state",
        _INNER: """_all_fsdp_states _exec_order_data _free_event_queue _unshard_stream _pre_unshard_stream
            _post_backward_stream _all_reduce_stream _post_backward_callback_queued _gradient_predivide_factor
            _gradient_postdivide_factor _use_full_prec_in_eval""",
    },
    "fsdp2": {
        "use parameters()": "fsdp_params _sharded_param_data sharded_param unsharded_param unsharded_accumulated_grad",
        _INNER: """set_custom_all_gather set_custom_reduce_scatter set_all_reduce_hook _comm_ctx comm_ctx
            _all_gather_result _all_gather_process_group
            _reduce_scatter_process_group _all_reduce_process_group wait_for_unshard _init_mp_dtypes""",
        _PUBLIC: """_states_to_forward_prefetch _states_to_backward_prefetch _auto_reshard_after_forward
            _reshard_after_forward _training_state _sharded_state _to_sharded _to_unsharded all_reduce_grads
            unshard_in_backward _module_fqn""",
    },
}
#: By backend and name, the repair.
MISSING_MEMBERS = {
    backend: {name: repair for repair, names in by_repair.items() for name in names.split()}
    for backend, by_repair in _MISSING.items()
}
#: These are there and are None, so only what is read from them fails.
ARE_NONE = {"_flat_param"}
NAMES = {name for members in MISSING_MEMBERS.values() for name in members}
#: FSDP1's functions that work on its flat parameters.
MISSING_FUNCTIONS = re.compile(
    r"torch\.distributed\.fsdp\.(_runtime_utils\._(unshard|reshard_grads|post_backward_hook|prefetch_handle)"
    r"|_unshard_param_utils\._unshard_\w+)"
)
