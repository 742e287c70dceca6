"""The private names that eager views need."""

_TENSOR = "torch.distributed.tensor"
_DISPATCHER = f"{_TENSOR}:DTensor._op_dispatcher"
_PROPAGATOR = f"{_TENSOR}._sharding_prop:ShardingPropagator"

PATHS = {
    # DTensor's description and dispatch
    "DTensorSpec": f"{_TENSOR}._dtensor_spec:DTensorSpec",
    "TensorMeta": f"{_TENSOR}._dtensor_spec:TensorMeta",
    "decode_shard_order": (
        f"{_TENSOR}._dtensor_spec:DTensorSpec._maybe_convert_StridedShard_to_shard_order"
    ),
    "StridedShard": f"{_TENSOR}.placement_types:_StridedShard",
    "MaskPartial": f"{_TENSOR}.placement_types:_MaskPartial",
    "OpSchema": f"{_TENSOR}._op_schema:OpSchema",
    "local_slot": f"{_TENSOR}:DTensor._local_tensor",
    "dispatcher": _DISPATCHER,
    "handlers": f"{_DISPATCHER}._custom_op_handlers",
    "dispatch_tail": f"{_TENSOR}._dispatch:OpDispatcher._dispatch_fast_path_python_tail",
    "unwrap_call": f"{_DISPATCHER}.unwrap_to_op_info",
    "run_on_local_tensors": f"{_DISPATCHER}._dispatch_get_local_results_slow_path",
    "leave_loss_parallel": f"{_TENSOR}.parallel.loss:_disable_custom_loss_ops",
    "is_in_mesh": "torch.distributed.device_mesh:DeviceMesh._is_current_rank_part_of_mesh",
    "replicate_plain": f"{_TENSOR}._dispatch:OpDispatcher._try_replicate_spec_for_scalar_tensor",
    "propagator": f"{_DISPATCHER}.sharding_propagator",
    "propagate": f"{_PROPAGATOR}.propagate_op_sharding_non_cached",
    "propagate_meta": f"{_PROPAGATOR}._propagate_tensor_meta_non_cached",
    "strategies": f"{_DISPATCHER}.sharding_propagator.op_strategy_funcs",
    "single_dim_strategies": f"{_DISPATCHER}.sharding_propagator.op_single_dim_strategy_funcs",
    "context_parallel_handlers": (
        f"{_TENSOR}.experimental._context_parallel._attention:existing_custom_ops"
    ),
    "redistribute_local": f"{_TENSOR}._redistribute:redistribute_local_tensor",
    "redistribute_forward": f"{_TENSOR}._redistribute:Redistribute.forward",
    "observe_redistribution": (
        f"{_TENSOR}._utils:ExplicitRedistributionContext.observe_redistribution"
    ),
    "explicit_redistribution": f"{_TENSOR}._utils:ExplicitRedistributionContext._local",
    "rng": f"{_TENSOR}._random",
    "LazyString": "torch._logging:LazyString",
    "all_to_all": "torch:ops._c10d_functional.all_to_all_single",
    "wait_tensor": "torch:ops._c10d_functional.wait_tensor",
    "is_tracing": "torch.distributed._functional_collectives:_are_we_tracing",
    "reset_fsdp_param": (
        "torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam.reset_sharded_param"
    ),
    "finish_fsdp_backward": (
        "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup.post_backward"
    ),
    "stage_tensor": (
        "torch.distributed.checkpoint._state_dict_stager:StateDictStager._offload_tensor"
    ),
    "load_checkpoint": "torch.distributed.checkpoint.state_dict_loader:_load_state_dict",
    "optimizer_foreach_types": "torch.optim.optimizer:_foreach_supported_types",
    # Wrapper tensors
    "make_wrapper": "torch:Tensor._make_wrapper_subclass",
    "new_dtensor": "torch:Tensor._dtensor__new__",
    "share_storage": "torch:_functionalize_unsafe_set",
    "is_alias_of": "torch._C:_is_alias_of",
    "set_conj": "torch._C:_set_conj",
    "set_neg": "torch._C:_set_neg",
    "neg_view": "torch:_neg_view",
    "pytree": "torch.utils._pytree",
    # The dispatcher and its modes
    "DispatchKey": "torch._C:DispatchKey",
    "DispatchKeySet": "torch._C:DispatchKeySet",
    "destroy_library": "torch.library:Library._destroy",
    "exclude_keys": "torch._C:_ExcludeDispatchKeyGuard",
    "after_autograd": "torch._C:_after_autograd_keyset",
    "ops_with_kernel": "torch._C:_dispatch_get_registrations_for_dispatch_key",
    "no_dispatch": "torch.utils._mode_utils:no_dispatch",
    "no_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "no_torch_function": "torch._C:DisableTorchFunction",
    "no_subclass_torch_function": "torch._C:DisableTorchFunctionSubclass",
    "torch_function_is_off": "torch._C:_is_torch_function_all_disabled",
    # Autograd and functorch
    "set_grad_enabled": "torch._C:_set_grad_enabled",
    "current_node": "torch._C:_current_autograd_node",
    "CreationMeta": "torch._C._autograd:CreationMeta",
    "get_creation_meta": "torch._C._autograd:_get_creation_meta",
    "set_creation_meta": "torch._C._autograd:_set_creation_meta",
    "is_functorch_wrapper": "torch._C._functorch:is_functorch_wrapped_tensor",
    "functorch_unwrap": "torch._C._functorch:get_unwrapped",
}
