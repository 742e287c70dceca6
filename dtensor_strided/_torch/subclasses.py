"""The private names that `subclasses` needs."""

PATHS = {
    "stock_alias_from_base": "torch._functorch._aot_autograd.functional_utils:gen_alias_from_base",
}
