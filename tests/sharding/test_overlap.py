import itertools
import random

from dtensor_strided.sharding import overlap
from dtensor_strided.sharding.layout import Layout
from dtensor_strided.sharding.overlap import intersect, overlaps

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


def test_intersection_is_exact():
    rng, met = random.Random(0), 0
    for _ in range(5000):
        root = brute.random_root(rng).layout
        a, b = brute.random_target(rng, root), brute.random_target(rng, root)
        expected = bool(set(brute.addresses(a)) & set(brute.addresses(b)))
        assert intersect(a, b) == expected, (a, b)
        met += expected
    assert 1000 < met < 4500


def test_large_interleaved_layouts_are_told_apart():
    n = 10**6
    even_columns, odd_columns = (Layout((n, n // 2), (n, 2), offset) for offset in (0, 1))
    left, right = (Layout((n, n // 2), (n, 1), offset) for offset in (0, n // 2))
    assert not intersect(even_columns, odd_columns) and not intersect(left, right)
    assert not intersect(Layout((n // 2,), (n + 1,)), right) and intersect(left, odd_columns)


def test_a_search_that_is_cut_short_misses_no_shared_address(monkeypatch):
    monkeypatch.setattr(overlap, "_MOST_CANDIDATES", 2)
    rng = random.Random(1)
    for _ in range(2000):
        root = brute.random_root(rng).layout
        a, b = brute.random_target(rng, root), brute.random_target(rng, root)
        assert intersect(a, b) or set(brute.addresses(a)).isdisjoint(brute.addresses(b)), (a, b)
