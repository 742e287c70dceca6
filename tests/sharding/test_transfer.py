import random

from dtensor_strided.sharding.layout import Layout
from dtensor_strided.sharding.ownership import Cut, Sharding
from dtensor_strided.sharding.request import Request, Sharded
from dtensor_strided.sharding.transfer import fetch_mesh_dims, plan_transfer, store_mesh_dims

from . import brute


def random_requests(count):
    rng = random.Random(0)
    for _ in range(count):
        root = brute.random_root(rng)
        target = brute.random_target(rng, root.layout)
        sharding = brute.random_sharding(rng, root.sharding.mesh, target.ndim)
        yield Request(root, Sharded(target, sharding))


def moved(request, transfer, parcel):
    """The addresses in a parcel, checked at both of its ends."""
    held = sorted(brute.held_addresses(request.root, parcel.owner))
    stored = {
        place: address
        for block in transfer.footprint.blocks
        for place, address in zip(*map(brute.addresses, block), strict=True)
    }
    if parcel.boxes is None:
        return list(set(held) & set(stored.values()))
    places, positions = (
        [a for box in parcel.boxes for a in brute.addresses(box[end])] for end in (0, 1)
    )
    assert [stored[place] for place in places] == [held[at] for at in positions]
    assert len(set(places)) == len(places)
    return [held[at] for at in positions]


def test_a_fetch_brings_every_element_and_both_ends_agree():
    for request in random_requests(500):
        ranks = brute.coordinates(request.mesh)
        plans = {c: plan_transfer(request, fetch_mesh_dims(request), c) for c in ranks}
        for c, plan in plans.items():
            got = [a for parcel in plan.as_viewer for a in moved(request, plan, parcel)]
            assert set(got) == set(brute.held_addresses(request.view, c)), request
            for parcel in plan.as_viewer:
                assert parcel in plans[parcel.owner].as_owner or not moved(request, plan, parcel)
            for parcel in plan.as_owner:
                theirs = plans[parcel.viewer]
                assert parcel in theirs.as_viewer or not moved(request, theirs, parcel)


def test_a_store_reaches_every_copy_of_every_element():
    for request in random_requests(500):
        ranks = brute.coordinates(request.mesh)
        plans = {c: plan_transfer(request, store_mesh_dims(request), c) for c in ranks}
        viewed = set(brute.addresses(request.view.layout))
        for c, plan in plans.items():
            got = {a for p in plan.as_owner for a in moved(request, plans[p.viewer], p)}
            assert got == viewed & set(brute.held_addresses(request.root, c)), request


def test_a_halo_among_many_ranks_is_one_box_per_neighbour():
    n, rows = 2**20, Sharding((1024,), (Cut(0, 0),))
    windows = Sharded(Layout((n - 2, n, 3), (n, 1, n)), rows)
    plan = plan_transfer(Request(Sharded(Layout.contiguous((n, n)), rows), windows), (0,), (500,))
    assert [(p.owner, [box[0].numel for box in p.boxes]) for p in plan.as_viewer] == [
        ((500,), [1024 * n]),
        ((501,), [2 * n]),
    ]
    assert [p.viewer for p in plan.as_owner] == [(499,), (500,)]
