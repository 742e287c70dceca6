"""The private names that compile support needs."""

PATHS = {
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
