"""Views inside selective activation checkpointing, against the unchecked run on one device."""

from functools import partial

import pytest
import torch
from torch.distributed.tensor import Partial, Shard
from torch.utils._debug_mode import DebugMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.harness import Collectives, assert_same, on_ranks

aten = torch.ops.aten
WINDOWS = (5, 2, 6), (6, 6, 1), 6


def checked(function, saves, *args):
    def policy(context, op, *args, **kwargs):
        return saves(op)

    contexts = partial(create_selective_checkpoint_contexts, policy)
    return checkpoint(function, *args, use_reentrant=False, context_fn=contexts)


def leaves(world, rows=7):
    plain = (world.numbered(rows, 6) % 5).requires_grad_()
    return plain, world.place(plain, [Shard(0)])


def gradient(result, leaf):
    return torch.autograd.grad(result, leaf, torch.ones_like(result))[0]


def local(x):
    return (x * x).t()[1:4].unsqueeze(0).square()


def exchanged(x):
    return (x * x).as_strided(*WINDOWS).square()


def exchanged_twice(x):
    """The second exchange runs after its op has returned, where checkpointing could count it."""
    rows = (x * 2).as_strided((6, 6), (6, 1), 0)
    first, second = rows.as_strided((4, 6), (6, 1), 0), x.as_strided((4, 6), (6, 1), 18)
    return (first.view(4, 2, 3) * second.view(4, 2, 3).clone()).square()


def sliced(x):
    first, second = (x * x)[1:].split(3)
    return (first[:, 1:] * second[:, :-1]).square()


POLICIES = {
    "nothing": lambda op: False,
    "everything": lambda op: True,
    "views": lambda op: op.is_view,
    "all but views": lambda op: not op.is_view,
}


@on_ranks(2, 3)
@pytest.mark.parametrize("function", [local, exchanged, exchanged_twice, sliced])
def test_gradients_are_those_of_the_unchecked_run(world, function):
    plain, x = leaves(world)
    for saves in POLICIES.values():
        result = checked(function, saves, x)
        assert_same(result, function(plain), geometry=False)
        assert_same(gradient(result, x), gradient(function(plain), plain), geometry=False)


@on_ranks(2)
def test_a_policy_saves_or_recomputes_the_exchange(world):
    def sent_in_backward(function, saves):
        result = checked(function, saves, x)
        with Collectives() as sent:
            gradient(result, x)
        return sent.names

    x = leaves(world)[1]
    assert sent_in_backward(local, POLICIES["nothing"]) == []
    # The gradient itself goes back in one exchange.
    saving = lambda op: op is aten.as_strided.default
    assert sent_in_backward(exchanged, saving) == ["batch_p2p_ops"]
    assert sent_in_backward(exchanged, POLICIES["nothing"]) == ["batch_p2p_ops"] * 2


@on_ranks(2)
def test_cold_and_warm_plans_look_the_same_to_the_policy(world):
    x, cold, warm = leaves(world, rows=11)[1], [], []
    for seen in (cold, warm):
        checked(lambda x: (local(x), exchanged(x)), lambda op, seen=seen: bool(seen.append(op)), x)
    assert cold == warm
    assert [op.name() for op in cold] == [
        *("aten::mul.Tensor", "aten::t", "aten::slice.Tensor", "aten::unsqueeze"),
        *("aten::pow.Tensor_Scalar", "aten::mul.Tensor", "aten::as_strided"),
        "aten::pow.Tensor_Scalar",
    ]


@on_ranks(2)
@pytest.mark.parametrize("placement", [Shard(0), Partial("max")], ids=["exchange", "reduction"])
def test_a_view_that_is_out_of_date_only_in_the_forward_pass(world, placement):
    def function(weight, rows):
        rows = rows.full_tensor() if hasattr(rows, "full_tensor") else rows
        return (weight.view(-1)[:24].view(4, 6).clone() * rows).square()

    plain = world.numbered(7, 6)
    base, weight = world.place(plain, [placement]), plain.clone().requires_grad_()
    rows = base[1:5]
    base.data.copy_(world.place(plain + 1, [placement]))
    expected = gradient(function(weight, plain[1:5] + 1), weight)
    saves = lambda op: op.namespace == "aten" and not op._schema.is_mutable
    assert torch.equal(gradient(checked(function, saves, weight, rows), weight), expected)


@on_ranks(2)
def test_writes_through_an_exchanged_view_are_recomputed(world):
    def function(x):
        y = x * x
        y.as_strided((4, 6), (6, 1), 6).mul_(3)
        return y.square()

    plain, x = leaves(world)
    result = checked(function, POLICIES["nothing"], x)
    assert_same(gradient(result, x), gradient(function(plain), plain), geometry=False)


@on_ranks(2)
def test_a_mode_inside_the_checkpoint_still_sees_the_exchange(world):
    def function(x):
        with sent:
            return exchanged_twice(x)

    plain, x = leaves(world)
    exchanged_twice(x)  # or the policy would save the fake ops that torch first plans `*` with
    sent = Collectives()
    result = checked(function, POLICIES["all but views"], x)
    assert sent.count == 3
    assert_same(gradient(result, x), gradient(exchanged_twice(plain), plain), geometry=False)


@on_ranks(2, timeout=300)
@pytest.mark.slow
def test_a_compiled_region_is_one_op_to_save_or_recompute(world):
    region = torch.compile(
        exchanged, fullgraph=True, options={"wrap_inductor_compiled_regions": True}
    )
    plain, x = leaves(world)
    expected = gradient(exchanged(plain).square(), plain)
    for saved, runs in ((True, 2), (False, 3)):  # forward and backward, and maybe forward again
        saves = lambda op, saved=saved: saved and op.name() == "inductor_compiled_code"
        with DebugMode() as mode:
            grad = gradient(checked(lambda x: region(x).square(), saves, x), x)
        assert mode.debug_string().count("inductor_compiled_code(") == runs
        assert_same(grad, expected, geometry=False)


@on_ranks(2)
@pytest.mark.parametrize("saved", [True, False])
def test_a_checkpoint_inside_a_compiled_function(world, saved):
    ops = [aten.as_strided.default] if saved else []
    contexts = partial(create_selective_checkpoint_contexts, ops)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def function(x):
        return checkpoint(exchanged_twice, x, use_reentrant=False, context_fn=contexts)

    plain, x = leaves(world)
    assert_same(gradient(function(x), x), gradient(exchanged_twice(plain), plain), geometry=False)
