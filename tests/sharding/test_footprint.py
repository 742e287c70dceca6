import math
import random

from dtensor_strided.sharding.chain import replay
from dtensor_strided.sharding.footprint import footprint
from dtensor_strided.sharding.layout import Layout
from dtensor_strided.sharding.ownership import Cut, Sharding

from . import brute


def test_the_chain_turns_the_buffer_into_the_piece():
    rng = random.Random(0)
    for _ in range(2000):
        root = brute.random_root(rng)
        target = brute.random_target(rng, root.layout)
        sharding = brute.random_sharding(rng, root.sharding.mesh, target.ndim)
        coordinate = rng.choice(brute.coordinates(sharding.mesh))
        shape, blocks, chain = footprint(target, sharding.piece(target.size, coordinate))
        buffer = {
            place: address
            for block in blocks
            for place, address in zip(*map(brute.addresses, block), strict=True)
        }
        assert sorted(buffer) == list(range(math.prod(shape)))
        piece = replay(chain, Layout.contiguous(shape))
        assert piece.size == sharding.local_size(target.size, coordinate)
        wanted = brute.held_addresses((target, sharding), coordinate)
        assert [buffer[place] for place in brute.addresses(piece)] == wanted


def test_windows_over_two_dims_store_each_element_once():
    windows = Layout((10, 5, 3, 4), (12, 2, 12, 1))
    piece = Sharding((2,), (Cut(0, 0),)).piece(windows.size, (1,))
    assert math.prod(footprint(windows, piece).shape) == (5 + 2) * 12
