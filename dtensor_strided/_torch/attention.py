"""The private names that flex attention on DTensors needs."""

from .hooks import Hook

CALL_FLEX = Hook(
    "torch._higher_order_ops.flex_attention:FlexAttentionHOP.__call__",
    "self, query, key, value, score_mod, block_mask, scale, kernel_options",
)
TRACE_FLEX_MOD = Hook(
    "torch._dynamo.variables.higher_order_ops:FlexAttentionHigherOrderVariable.create_wrapped_node"
)
