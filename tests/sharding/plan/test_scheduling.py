"""Every rank's program, run together, against the request read element by element."""

import itertools
import random
from collections import Counter

import pytest

from dtensor_strided.sharding.layout import Layout
from dtensor_strided.sharding.plan import boxes, holding
from dtensor_strided.sharding.plan.loads import Way
from dtensor_strided.sharding.plan.ownership import Cut, Sharding
from dtensor_strided.sharding.plan.planner import plan
from dtensor_strided.sharding.plan.program import AllToAll, Swap
from dtensor_strided.sharding.plan.request import (
    Copy,
    Destination,
    Reach,
    Request,
    Sharded,
    view_request,
)
from dtensor_strided.sharding.plan.scheduling import longest_listing, schedule

from .. import brute
from .simulator import listed, run_all

FILL, OLD = -1, -2


def random_view(rng):
    root = brute.random_root(rng)
    target = brute.random_target(rng, root.layout)
    sharding = brute.random_sharding(rng, root.sharding.mesh, target.ndim)
    return view_request(root, Sharded(target, sharding))


def random_copies(rng):
    """Reversed and repeated windows of two sources, side by side with gaps, and maybe halos."""
    first = brute.random_root(rng)
    mesh, ndim = first.sharding.mesh, first.layout.ndim
    sources = first, Sharded(first.layout, brute.random_sharding(rng, mesh, ndim))
    dim, copies, end = rng.randrange(ndim), [], 0
    for _ in range(rng.randint(1, 3)):
        start = [rng.choice([0, rng.randrange(n)]) for n in first.layout.size]
        window = first.layout.narrowed(
            start, [n - i for n, i in zip(first.layout.size, start, strict=True)]
        )
        window = window.flipped([d for d in range(ndim) if rng.random() < 0.3])
        window = window._replace(stride=tuple(s * (rng.random() < 0.85) for s in window.stride))
        end += rng.choice([0, 0, 2])
        copies.append(Copy(window, tuple(end * (d == dim) for d in range(ndim)), rng.randrange(2)))
        end += window.size[dim]
    size = tuple(end if d == dim else n for d, n in enumerate(first.layout.size))
    reaches = tuple(
        Reach(n * 2 // 3 + 1, 3, 2, -2, 3) if rng.random() < 0.3 else None for n in size
    )
    sharding = rng.choice([first.sharding, brute.random_sharding(rng, mesh, ndim)])
    destination = Destination(size, tuple(rng.sample(range(ndim), ndim)), sharding, reaches)
    return Request(destination, sources, tuple(copies), FILL)


def wanted(request, me):
    """The (source, address) of each element of a rank's piece, or FILL."""
    size, _, sharding, reaches = request.destination
    reaches = reaches or [None] * len(size)
    cut = [reach.size if reach else n for n, reach in zip(size, reaches, strict=True)]
    indices = [
        reach.span(mine[0], mine[-1] + 1, n) if reach and mine else mine
        for mine, reach, n in zip(brute.held_indices(cut, sharding, me), reaches, size, strict=True)
    ]
    found = []
    for index in itertools.product(*indices):
        found.append(FILL)
        for window, start, source in request.copies:
            inside = [i - first for i, first in zip(index, start, strict=True)]
            if all(0 <= i < n for i, n in zip(inside, window.size, strict=True)):
                found[-1] = source, window.narrowed(inside, window.size).offset
    return found


def held(request, me):
    pieces = (sorted(brute.held_addresses(source, me)) for source in request.sources)
    return [[(at, address) for address in piece] for at, piece in enumerate(pieces)]


def cases(make, way, monkeypatch):
    """Requests with their programs: relayed or not, point to point or not, boxed or listed."""
    rng = random.Random(0)
    for _ in range(250):
        request, most_boxes = make(rng), rng.choice([256, 256, 1])
        monkeypatch.setattr(boxes, "MOST_BOXES", most_boxes)
        monkeypatch.setattr(holding, "MOST_BOXES", most_boxes)
        plans = {me: plan(request, me) for me in brute.coordinates(request.mesh)}
        one = next(iter(plans.values()))
        dims = one.fetch_dims if way is Way.FETCH else one.store_dims
        hops = [dims] if dims and rng.random() < 0.5 else [(m,) for m in dims]
        can_swap = rng.random() < 0.7
        yield (
            request,
            one,
            hops,
            {me: schedule([mine], way, hops, me, listed, can_swap) for me, mine in plans.items()},
        )


makers = pytest.mark.parametrize("make", [random_view, random_copies])


@makers
def test_a_fetch_brings_every_element(make, monkeypatch):
    for request, _, hops, programs in cases(make, Way.FETCH, monkeypatch):
        operands = {
            me: [*held(request, me), [None] * program.operands[-1].numel]
            for me, program in programs.items()
        }
        run_all(programs, operands, hops, request.mesh)
        for me, program in programs.items():
            piece = brute.addresses(program.footprints[0].piece)
            assert [operands[me][-1][at] for at in piece] == wanted(request, me), request


@makers
def test_a_store_reaches_every_replica_of_every_element_and_nothing_else(make, monkeypatch):
    for request, _, hops, programs in cases(make, Way.STORE, monkeypatch):
        operands, shown = {}, {e for me in programs for e in wanted(request, me)}
        for me, program in programs.items():
            buffer = [None] * program.operands[-1].numel
            places = brute.addresses(program.footprints[0].piece)
            for at, element in zip(places, wanted(request, me), strict=True):
                buffer[at] = element
            operands[me] = [*([OLD] * len(piece) for piece in held(request, me)), buffer]
        run_all(programs, operands, hops, request.mesh)
        for me in programs:
            expected = [[e if e in shown else OLD for e in piece] for piece in held(request, me)]
            assert operands[me][:-1] == expected, request


@makers
def test_an_add_counts_every_use_of_an_element_once(make, monkeypatch):
    for request, _, hops, programs in cases(make, Way.ADD, monkeypatch):
        cutting, uses, operands = request.destination.sharding.cutting_mesh_dims, Counter(), {}
        for me, program in programs.items():
            if not any(c for m, c in enumerate(me) if m not in cutting):  # one replica of each
                uses.update(wanted(request, me))
            shown = Counter(brute.addresses(program.footprints[0].piece))
            buffer = [shown[at] for at in range(program.operands[-1].numel)]
            operands[me] = [*([0] * len(piece) for piece in held(request, me)), buffer]
        run_all(programs, operands, hops, request.mesh)
        for me in programs:
            assert operands[me][:-1] == [[uses[e] for e in p] for p in held(request, me)], request


def among_many(view, me, ranks=1024, n=2**20):
    rows = Sharding((ranks,), (Cut(0, 0),))
    request = view_request(Sharded(Layout.contiguous((n, n)), rows), Sharded(view, rows))
    return schedule([plan(request, (me,))], Way.FETCH, [(0,)], (me,), listed)


def test_a_halo_among_many_ranks_is_one_message_each_way():
    n = 2**20
    program = among_many(Layout((n - 2, n, 3), (n, 1, n)), 500)
    (swap,) = (step for step in program.steps if isinstance(step, Swap))
    assert [(peer, part.layout.numel) for peer, part in swap.receives] == [(501, 2 * n)]
    assert [peer for peer, _ in swap.sends] == [499] and len(program.steps) == 3


def test_ranks_with_many_partners_all_choose_an_all_to_all():
    transposed = Layout((64, 64), (1, 64))
    for me in range(16):
        kinds = {type(step) for step in among_many(transposed, me, ranks=16, n=64).steps}
        assert AllToAll in kinds and Swap not in kinds


def test_only_an_irregular_request_needs_listing():
    rows = Sharding((2,), (Cut(0, 0),))
    root = Sharded(Layout.contiguous((10**6,)), rows)
    tangle = plan(view_request(root, Sharded(Layout((10**5, 10**5), (3, 2)), rows)), (0,))
    assert longest_listing(tangle, Way.FETCH) == 0
    assert longest_listing(tangle, Way.STORE) == 10**10 // 2
