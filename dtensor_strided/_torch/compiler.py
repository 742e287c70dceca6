"""The private names that compile support needs."""

_AOT = "torch._functorch._aot_autograd"
_PARTITIONERS = "torch._functorch.partitioners"

PATHS = {
    "distributed_config": "torch.distributed.config",
    "GuardBuilder": "torch._dynamo.guards:GuardBuilder",
    "install_guard": "torch._dynamo.guards:install_guard",
    "sources": "torch._dynamo.source",
    "gen_alias_from_base": f"{_AOT}.runtime_wrappers:gen_alias_from_base",
    "process_tangent": f"{_AOT}.runtime_wrappers:AOTDispatchAutograd.process_runtime_tangent",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FunctionalTensor": "torch._subclasses.functional_tensor:FunctionalTensor",
    "is_fake": "torch._subclasses.fake_tensor:is_fake",
    "detect_fake_mode": "torch._guards:detect_fake_mode",
    "unwrap_fake_object": "torch._library.fake_class_registry:maybe_unwrap_fake_script_object",
    "clear_dispatch_cache": "torch._C:_clear_DTensor_sharding_propagator_cache",
    "eval_frame": "torch._C._dynamo.eval_frame",
    "describe_tensor": "torch._subclasses.meta_utils:MetaTensorDescriber.describe_tensor",
    "call_user_compiler": "torch._dynamo.output_graph:OutputGraph.call_user_compiler",
    "capture": "torch._dynamo.convert_frame:fullgraph_capture",
    "compile_subgraph": "torch._dynamo.output_graph:OutputGraph.compile_subgraph",
    "overlapping_tensors": "torch._C._dynamo.guards:compute_overlapping_tensors",
    "trace_tensor_method": "torch._dynamo.variables.tensor:TensorVariable.call_method",
    "ConstantVariable": "torch._dynamo.variables.constant:ConstantVariable",
    "aot_config": "torch._functorch.config",
    "extract_spec_guard": "torch._dynamo.guards:extract_dtensor_spec",
    "check_spec_guard": "torch._dynamo.guards:check_dtensor_spec",
    "same_spec": "torch.distributed.tensor._dtensor_spec:DTensorSpec._check_equals",
    "capture_joint_graph": f"{_AOT}.graph_compile:aot_dispatch_autograd_graph",
    "capture_forward_graph": f"{_AOT}.graph_compile:aot_dispatch_base_graph",
    "is_not_collective": f"{_PARTITIONERS}:is_not_collective",
    "merge_common_nodes": f"{_PARTITIONERS}:fx_graph_cse",
    "reorder_backward": f"{_PARTITIONERS}:reordering_to_mimic_autograd_engine",
    "is_tangent": f"{_PARTITIONERS}:_is_tangent",
    "functionalize": "torch._subclasses.functional_tensor:FunctionalTensorMode.__torch_dispatch__",
    "is_dense": "torch._prims_common:is_non_overlapping_and_dense_or_false",
}

REINPLACE = "torch._inductor.fx_passes.reinplace:reinplace_inplaceable_ops_core"
