"""The handler of an op with one operand, for which torch has a rule that gathers."""

from collections.abc import Callable
from typing import Any

import torch

from ..._torch.patches import Handler, Op, untraced
from ...runtime import specs
from ...runtime.cache import frozen, planned, recall, remember
from ...runtime.fallbacks import run_stock
from ...runtime.specs import Spec
from ...settings import settings
from ...tensor.wrapper import wrap
from .assembly import Assembly, sharded_dims, stock_answer


def serve(plan: Callable[..., Assembly], changed_dims: Callable[..., set[int]]) -> Handler:
    """Both are given the op's arguments, with a spec for the tensor."""

    @planned
    def plan_once(spec: Spec, *rest: Any) -> Assembly:
        assembly = plan(spec, *rest)
        is_local = (
            not sharded_dims(spec) & changed_dims(spec, *rest)
            and assembly.reductions == (None,)
            and specs.sharding_of(assembly.result) == specs.sharding_of(spec)
            and specs.in_mesh(spec)
        )
        return Assembly(assembly.result, None) if is_local else assembly

    def choose(op: Op, args: tuple[Any, ...], rest: tuple[Any, ...]) -> Assembly | None:
        """None leaves the call to torch, which keeps sizes symbolic."""
        spec = args[0]._spec
        if specs.rank_is_symbolic():
            return None
        symbolic = specs.is_symbolic(spec, rest)
        wanted = sharded_dims(spec) if settings().domain_parallel else set()
        if wanted and (not symbolic or wanted & changed_dims(spec, *rest)):
            return plan_once(spec, *rest)
        if (answer := stock_answer(op, args)) is None:
            return plan_once(spec, *rest)
        if answer.needs_redistribute or symbolic or not specs.in_mesh(spec):
            return None
        assert isinstance(answer.output_spec, Spec)
        return Assembly(answer.output_spec, None)

    @untraced
    def handle(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        source, rest = args[0], frozen(args[1:])
        spec, local = source._spec, source._local_tensor
        key = op, rest
        is_real = type(local) is torch.Tensor
        if not (is_real and (assembly := recall(spec, key))):
            if (assembly := choose(op, args, rest)) is None:
                return run_stock(op, args, kwargs)
            if is_real:
                remember(spec, key, assembly)
        if assembly.plan is None:
            return wrap(op(local, *args[1:]), assembly.result)
        return assembly.run(op, (source,))

    return handle
