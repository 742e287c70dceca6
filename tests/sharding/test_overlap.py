import itertools

from dtensor_strided.sharding.layout import Layout
from dtensor_strided.sharding.overlap import overlaps

from . import brute


def test_every_small_layout():
    sizes = itertools.combinations_with_replacement(range(1, 5), 3)
    for size, stride in itertools.product(
        sizes, itertools.product([0, 1, 2, 3, 5, 6, 7, 16], repeat=3)
    ):
        layout = Layout(size, stride)
        assert overlaps(layout) == (len(set(brute.addresses(layout))) < layout.numel), layout


def test_a_band_of_a_huge_matrix_does_not_overlap():
    n = 10**6
    assert not overlaps(Layout((n // 2, n // 2), (n + 1, n)))
    assert overlaps(Layout((n // 2, 2, 2), (n + 1, n, 1)))
