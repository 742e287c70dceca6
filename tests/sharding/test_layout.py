from itertools import permutations, product

import pytest
import torch

from dtensor_strided.sharding.layout import Layout

SMALL = [
    Layout(size, stride, 3)
    for ndim in range(3)
    for size in product(range(4), repeat=ndim)
    for stride in product(range(5), repeat=ndim)
]


def addresses(layout):
    return torch.arange(40).as_strided(*layout).flatten().tolist()


def test_counts_and_bounds_agree_with_the_addresses():
    for layout in SMALL:
        found = addresses(layout)
        assert layout.numel == len(found)
        assert layout.is_empty == (not found)
        assert layout.is_empty or layout.last == max(found)
        assert layout.is_dense == (sorted(found) == [*range(3, 3 + len(found))]), layout


@pytest.mark.parametrize("size", [(), (4,), (2, 3, 4), (2, 1, 3), (2, 0, 3)])
def test_dense_strides_are_torchs(size):
    assert Layout.contiguous(size).stride == torch.empty(size).stride()
    for order in permutations(range(len(size))):
        assert Layout.dense(size, order).stride == torch.empty_permuted(size, order).stride()


def test_order_permutes_to_descending_strides():
    layout = Layout((2, 3, 4), (1, 8, 2), 5)
    assert layout.permuted(layout.order) == Layout((3, 4, 2), (8, 2, 1), 5)


def test_of_dims_inverts_dims():
    assert all(Layout.of_dims(layout.dims, 1).shifted(2) == layout for layout in SMALL)


@pytest.mark.parametrize(
    "other, same",
    [
        (Layout((1, 3), (9, 2), 4), True),
        (Layout((1, 3), (6, 1), 4), False),
        (Layout((1, 3), (6, 2), 0), False),
        (Layout((3,), (2,), 4), False),
    ],
)
def test_same_as_ignores_only_the_strides_of_size_1_dims(other, same):
    assert Layout((1, 3), (6, 2), 4).same_as(other) == same
