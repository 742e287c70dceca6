"""The private names that `attention` needs."""

PATHS = {
    "call_flex": "torch._higher_order_ops.flex_attention:FlexAttentionHOP.__call__",
    "trace_flex_mod": (
        "torch._dynamo.variables.higher_order_ops:"
        "FlexAttentionHigherOrderVariable.create_wrapped_node"
    ),
}
