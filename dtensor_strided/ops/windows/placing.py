"""Chooses the placements of a window op's result, and finds the indices that a rank then owns."""

from collections.abc import Collection, Mapping, Sequence

from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from ..._torch.core import OpSchema, sharding_propagator
from ...runtime import specs
from ...runtime.specs import Placements, Spec
from ...settings import settings
from ...sharding.plan.halos import owned
from .calls import Call
from .pieces import Result


def following(
    operand: Spec, size: Sequence[int], dims: int, cuttable: Collection[int], linear: bool = False
) -> Placements:
    """The placements of `operand`, for a result of `size` with windows along its last `dims` dims.

    A shard of one of those stays if the dim is `cuttable`, and has a row for each rank.
    """
    rows, placements = list(size), list[Placement]()
    for placement, ranks in zip(operand.placements, specs.real_mesh(operand).shape, strict=True):
        dim = specs.shard_dim(placement)
        if dim is None:
            placements.append(placement if linear and _adds_up(placement, operand) else Replicate())
        elif dim < len(size) - dims:
            placements.append(placement)
        elif dim in cuttable and rows[dim] >= ranks:
            placements.append(Shard(dim))
            rows[dim] //= ranks
        else:
            placements.append(Replicate())
    return tuple(placements)


def stock_result(call: Call, which: int = 0) -> Spec:
    """A result as torch's rule has it. Raises if that refuses, or if there is none."""
    args = tuple(list(v) if isinstance(v, tuple) else v for v in call.named.values())
    sharding = sharding_propagator.propagate_op_sharding_non_cached(OpSchema(call.op, args, {}))
    found = sharding.output_spec
    spec = found[which] if isinstance(found, Sequence) else found
    assert spec is not None
    return spec


def stock_placements(call: Call, which: int = 0) -> Placements | None:
    """What torch gives a result, at the levels that keep that and if it gives any."""
    if settings().domain_parallel:
        return None
    try:
        spec = stock_result(call, which)
    except (RuntimeError, AssertionError):
        return None
    except TypeError:  # Torch 2.13's meta kernels for interpolation fail so on an empty batch.
        if any(isinstance(v, Spec) and 0 in v.shape for v in call.named.values()):
            return None
        raise
    # Kernels round integers, so the shares of those would not add up.
    return tuple(
        Replicate() if p.is_partial() and not _adds_up(p, spec) else p for p in spec.placements
    )


def as_stock_on_single_ranks(result: Result, call: Call, which: int = 0) -> Result:
    """Over a mesh dim of size 1 any placement is right, so torch's is kept."""
    mesh = specs.real_mesh(result.spec).shape
    if 1 not in mesh or (stock := stock_placements(call, which)) is None:
        return result
    choices = zip(mesh, result.spec.placements, stock, strict=True)
    placements = [theirs if ranks == 1 else ours for ranks, ours, theirs in choices]
    return result._replace(spec=specs.with_placements(result.spec, placements))


def suits_stock_rule(operands: Sequence[Spec]) -> bool:
    """Whether torch's rule for pooling or interpolation does as this level promises."""
    for spec in operands:
        dims = {specs.shard_dim(p) for p in spec.placements}
        if settings().domain_parallel and not dims <= {None, 0}:
            return False
        if 1 in dims and spec.shape[1] % spec.mesh.size():  # its kernels refuse to have no channels
            return False
    return True


def cut_dims(result: Result, dims: int) -> list[int]:
    """Those of the last `dims` dims that are divided among ranks."""
    return [d for d in specs.sharding_of(result.spec).cut_dims if d >= result.spec.ndim - dims]


def owned_ranges(result: Result, dims: Collection[int]) -> Mapping[int, range]:
    """This rank's indices along `dims`. There are none if its piece is empty."""
    me, sharding = specs.coordinate(result.spec), specs.sharding_of(result.spec)
    if me is None or result.is_empty:
        return {}
    return {dim: owned(sharding, dim, result.spec.shape[dim], me) for dim in dims}


def _adds_up(placement: Placement, spec: Spec) -> bool:
    dtype = specs.dtype_of(spec)
    is_sum = type(placement) is Partial and placement.reduce_op in ("sum", "avg")
    return is_sum and (dtype.is_floating_point or dtype.is_complex)
