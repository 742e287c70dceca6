import random

from dtensor_strided.sharding.plan.ownership import Comb, Cut, Sharding, count_below, index_at

from .. import brute


def listed(indices):
    return [
        comb.start + tooth * comb.period + i
        for comb in indices
        for tooth in range(comb.teeth)
        for i in range(comb.length)
    ]


def test_pieces_match_repeated_chunking():
    rng = random.Random(0)
    for _ in range(1500):
        size = [rng.randint(0, 40) for _ in range(rng.randint(1, 2))]
        sharding = brute.random_sharding(rng, rng.choice(brute.MESHES), len(size))
        coordinate = rng.choice(brute.coordinates(sharding.mesh))
        wanted = brute.held_indices(size, sharding, coordinate)
        for indices, want in zip(sharding.piece(size, coordinate), wanted, strict=True):
            assert listed(indices) == want
            assert [count_below(indices, i) for i in want] == list(range(len(want)))
            assert [index_at(indices, at) for at in range(len(want))] == want


def test_fsdp_over_tensor_parallelism_holds_one_range():
    sharding = Sharding((2, 2), (Cut(0, 0, split_factor=2), Cut(1, 0)))
    assert sharding.piece((8,), (0, 1)) == ((Comb(4, 2),),)


def test_a_large_split_factor_stays_one_comb():
    sharding = Sharding((4,), (Cut(0, 0, split_factor=10**9),))
    assert sharding.piece((8 * 10**9,), (1,)) == ((Comb(2, 2, 10**9, 8),),)
