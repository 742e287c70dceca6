"""Brings each rank the block that its kernel needs, and makes a DTensor of the result."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor

from ...runtime import specs
from ...runtime.exchange import fetch, plan_for, store
from ...runtime.local import outside_mesh
from ...runtime.redistribution import redistributed
from ...runtime.specs import Placements, Spec
from ...sharding.layout import Layout
from ...sharding.plan.halos import Frame, fetched_ranges, halo_request, owned
from ...sharding.plan.ownership import count
from ...sharding.plan.planner import Plan
from ...sharding.plan.request import Reach, Sharded
from ...tensor.wrapper import wrap

Widths = tuple[int, ...]  # as `F.pad` takes them, or none for no change


class Result(NamedTuple):
    spec: Spec
    local_size: tuple[int, ...] | None  # None outside the mesh
    memory_format: torch.memory_format

    @classmethod
    def of(
        cls,
        like: Spec,
        size: Sequence[int],
        placements: Placements,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> "Result":
        layout = Layout.dense(size, order_of(memory_format, len(size)))
        spec = specs.make_spec(like.mesh, placements, layout, specs.dtype_of(like))
        me = specs.coordinate(spec)
        local_size = None if me is None else specs.sharding_of(spec).local_size(size, me)
        return cls(spec, local_size, memory_format)

    @property
    def is_empty(self) -> bool:
        return self.local_size is None or 0 in self.local_size

    def zeros(self, like: torch.Tensor) -> torch.Tensor:
        if self.local_size is None:
            return outside_mesh(like, self.spec.ndim)
        return new_empty(like, self.local_size, self.memory_format).zero_()

    def wrap(self, local: torch.Tensor) -> DTensor:
        if self.local_size is not None:
            local = local.contiguous(memory_format=self.memory_format)
        return wrap(local, self.spec)


class Halo(NamedTuple):
    """What a rank needs of an operand beyond the indices that its placements give it."""

    reaches: Mapping[int, Reach]
    frames: Mapping[int, Frame]  # for the same dims; none on a rank that owns nothing
    zero_padded: bool = False


NO_HALO = Halo({}, {})


class Passage(NamedTuple):
    """The way between a tensor's local piece and the block that a kernel works on."""

    given: Spec | None  # set if torch first redistributes the tensor from this spec
    spec: Spec
    plan: Plan | None  # None if a rank holds just what it needs
    margins: Widths  # the zeros around that

    @classmethod
    def of(
        cls,
        spec: Spec,
        placements: Placements,
        memory_format: torch.memory_format = torch.contiguous_format,
        halo: Halo = NO_HALO,
        by_torch: bool = False,
    ) -> "Passage":
        """Torch makes any reduction, and with `by_torch` every other change of placements too."""
        given, wanted = None, specs.with_placements(spec, placements)
        changes = [(p, q) for p, q in zip(spec.placements, placements, strict=True) if p != q]
        if any(by_torch or p.is_partial() or q.is_partial() for p, q in changes):
            given, spec = spec, wanted
        layout, sharding = specs.layout_in(spec), specs.sharding_of(wanted)
        if (me := specs.coordinate(spec)) is None:
            return cls(None, spec, None, ())
        source = Sharded(Layout.dense(layout.size, layout.order), specs.sharding_of(spec))
        if not halo.reaches and source.sharding == sharding:
            return cls(given, spec, None, ())
        order = order_of(memory_format, layout.ndim)
        request = halo_request(source, order, sharding, halo.reaches, halo.zero_padded)
        plan, fetched = plan_for(spec, request), fetched_ranges(request, me)
        is_held = (
            not plan.crosses_ranks
            and source.sharding == sharding
            and all(
                span == owned(sharding, dim, layout.size[dim], me) for dim, span in fetched.items()
            )
        )
        margins = {dim: _margins(fetched[dim], frame.block) for dim, frame in halo.frames.items()}
        return cls(given, spec, None if is_held else plan, widths(margins, layout.ndim))

    def redistribute(self, local: torch.Tensor) -> torch.Tensor:
        if self.given is None:
            return local
        return redistributed(local, self.given, self.spec)

    def fetch(self, local: torch.Tensor) -> torch.Tensor:
        """The block, from the local tensor as `redistribute` leaves it."""
        return pad(local if self.plan is None else fetch(self.spec, self.plan, local), self.margins)

    def take(self, local: torch.Tensor) -> torch.Tensor:
        if self.given is None and self.plan is None and not self.margins:
            return local
        return self.fetch(self.redistribute(local))

    def add_up(self, block: torch.Tensor | None, result: Result, like: torch.Tensor) -> DTensor:
        """The transpose of `fetch`: the sum of all ranks' blocks. None stands for zeros."""
        if block is not None:
            block = crop(block, self.margins)
        if self.plan is None:
            return result.wrap(result.zeros(like) if block is None else block)
        if block is None:
            me = specs.coordinate(self.spec)
            assert me is not None
            block = like.new_zeros([*map(count, self.plan.request.destination.piece(me))])
        total = result.zeros(like)
        store(self.spec, self.plan, block, total, add=True)
        return result.wrap(total)


def widths(ends: Mapping[int, tuple[int, int]], ndim: int) -> Widths:
    """From what to add before and after some of the dims."""
    each = tuple(n for dim in reversed(range(ndim)) for n in ends.get(dim, (0, 0)))
    return each if any(each) else ()


def pad(tensor: torch.Tensor, by: Widths) -> torch.Tensor:
    return torch.constant_pad_nd(tensor, by) if by else tensor


def crop(tensor: torch.Tensor, by: Widths) -> torch.Tensor:
    return torch.constant_pad_nd(tensor, [-n for n in by]) if by else tensor


def order_of(memory_format: torch.memory_format, ndim: int) -> tuple[int, ...]:
    if memory_format == torch.contiguous_format:
        return tuple(range(ndim))
    return (0, *range(2, ndim), 1)


def new_empty(
    like: torch.Tensor, size: Sequence[int], memory_format: torch.memory_format
) -> torch.Tensor:
    return like.new_empty_strided(
        size, Layout.dense(size, order_of(memory_format, len(size))).stride
    )


def _margins(fetched: range, block: range) -> tuple[int, int]:
    if not fetched:
        return 0, len(block)
    return fetched.start - block.start, block.stop - fetched.stop
