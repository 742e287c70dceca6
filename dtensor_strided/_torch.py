"""Every private torch name that the package uses. docs/architecture.md says why each is needed.

Names resolve on first use, so that `enable()` can report a missing one before it changes anything.
"""

from pkgutil import resolve_name
from typing import Any

_TENSOR = "torch.distributed.tensor"
_DISPATCHER = f"{_TENSOR}:DTensor._op_dispatcher"

PATHS = {
    # DTensor's description and dispatch
    "DTensorSpec": f"{_TENSOR}._dtensor_spec:DTensorSpec",
    "TensorMeta": f"{_TENSOR}._dtensor_spec:TensorMeta",
    "decode_shard_order": (
        f"{_TENSOR}._dtensor_spec:DTensorSpec._maybe_convert_StridedShard_to_shard_order"
    ),
    "StridedShard": f"{_TENSOR}.placement_types:_StridedShard",
    "OpSchema": f"{_TENSOR}._op_schema:OpSchema",
    "local_slot": f"{_TENSOR}:DTensor._local_tensor",
    "dispatcher": _DISPATCHER,
    "handlers": f"{_DISPATCHER}._custom_op_handlers",
    "dispatch_tail": f"{_TENSOR}._dispatch:OpDispatcher._dispatch_fast_path_python_tail",
    "replicate_plain": f"{_TENSOR}._dispatch:OpDispatcher._try_replicate_spec_for_scalar_tensor",
    "propagate": f"{_DISPATCHER}.sharding_propagator.propagate_op_sharding_non_cached",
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
    "rng": f"{_TENSOR}._random",
    "LazyString": "torch._logging:LazyString",
    "collectives": "torch.distributed._functional_collectives",
    "is_tracing": "torch.distributed._functional_collectives:_are_we_tracing",
    "reset_fsdp_param": (
        "torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam.reset_sharded_param"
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
    "set_state": "torch._utils:_set_obj_state",
    "pytree": "torch.utils._pytree",
    # The dispatcher and its modes
    "DispatchKey": "torch._C:DispatchKey",
    "DispatchKeySet": "torch._C:DispatchKeySet",
    "exclude_keys": "torch._C:_ExcludeDispatchKeyGuard",
    "after_autograd": "torch._C:_after_autograd_keyset",
    "ops_with_kernel": "torch._C:_dispatch_get_registrations_for_dispatch_key",
    "no_dispatch": "torch.utils._mode_utils:no_dispatch",
    "no_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "no_torch_function": "torch._C:DisableTorchFunction",
    "no_subclass_torch_function": "torch._C:DisableTorchFunctionSubclass",
    "torch_function_is_off": "torch._C:_is_torch_function_all_disabled",
    "active_debug_mode": "torch.utils._debug_mode:get_active_debug_mode",
    # Autograd and functorch
    "set_grad_enabled": "torch._C:_set_grad_enabled",
    "current_node": "torch._C:_current_autograd_node",
    "CreationMeta": "torch._C._autograd:CreationMeta",
    "get_creation_meta": "torch._C._autograd:_get_creation_meta",
    "set_creation_meta": "torch._C._autograd:_set_creation_meta",
    "is_functorch_wrapper": "torch._C._functorch:is_functorch_wrapped_tensor",
    "functorch_unwrap": "torch._C._functorch:get_unwrapped",
    # Compile
    "distributed_config": "torch.distributed.config",
    "GuardBuilder": "torch._dynamo.guards:GuardBuilder",
    "install_guard": "torch._dynamo.guards:install_guard",
    "sources": "torch._dynamo.source",
    "gen_alias_from_base": "torch._functorch._aot_autograd.runtime_wrappers:gen_alias_from_base",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FunctionalTensor": "torch._subclasses.functional_tensor:FunctionalTensor",
    "is_fake": "torch._subclasses.fake_tensor:is_fake",
    "detect_fake_mode": "torch._guards:detect_fake_mode",
    "unwrap_fake_object": "torch._library.fake_class_registry:maybe_unwrap_fake_script_object",
    "eval_frame": "torch._C._dynamo.eval_frame",
    "describe_tensor": "torch._subclasses.meta_utils:MetaTensorDescriber.describe_tensor",
    "call_user_compiler": "torch._dynamo.output_graph:OutputGraph.call_user_compiler",
    "extract_spec_guard": "torch._dynamo.guards:extract_dtensor_spec",
    "check_spec_guard": "torch._dynamo.guards:check_dtensor_spec",
}


def __getattr__(name: str) -> Any:
    if name not in PATHS:
        raise AttributeError(name)
    globals()[name] = value = resolve_name(PATHS[name])
    return value


def missing() -> list[str]:
    """The names that the installed torch lacks."""
    absent = []
    for path in PATHS.values():
        try:
            resolve_name(path)
        except (ImportError, AttributeError):
            absent.append(path.replace(":", "."))
    return absent


def current(name: str) -> Any:
    """What a name is bound to now, for the few that torch rebinds."""
    return resolve_name(PATHS[name])


def owner(name: str) -> tuple[Any, str]:
    """The module or class that holds a name, and its attribute there."""
    module, _, qualified = PATHS[name].partition(":")
    holder, _, attribute = qualified.rpartition(".")
    return resolve_name(f"{module}:{holder}"), attribute
