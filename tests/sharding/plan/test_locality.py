import random

from dtensor_strided.sharding.layout import Layout
from dtensor_strided.sharding.plan.locality import is_in_place, local_view
from dtensor_strided.sharding.plan.request import Sharded, view_request
from dtensor_strided.sharding.plan.strategy import local_sharding, nearest_sharding

from .. import brute


def test_a_request_in_place_finds_its_elements_on_every_rank():
    rng, in_place = random.Random(0), 0
    for _ in range(3000):
        root = brute.random_root(rng)
        target = brute.random_target(rng, root.layout)
        sharding = local_sharding(root, target) or nearest_sharding(root, target)
        request = view_request(root, Sharded(target, sharding))
        if not is_in_place(request):
            continue
        in_place += 1
        for coordinate in brute.coordinates(request.mesh):
            held = sorted(brute.held_addresses(root, coordinate))
            wanted = brute.held_addresses(request.view, coordinate)
            assert set(wanted) <= set(held), request
            if (local := local_view(request, coordinate)) is not None:
                assert [held[at] for at in brute.addresses(local)] == wanted, request
    assert in_place > 800


def test_a_rank_is_told_when_its_piece_is_no_view_of_what_it_holds():
    root = Sharded(Layout.contiguous((4,)), brute.Sharding((2,), (brute.Cut(0, 0),)))
    request = view_request(root, Sharded(Layout((3,), (1,), 1), root.sharding))
    assert local_view(request, (0,)) is None
    assert local_view(request, (1,)).same_as(Layout((1,), (1,), 1))
