import pytest

from dtensor_strided.sharding.layout import Layout
from dtensor_strided.sharding.plan.ownership import Cut, Sharding
from dtensor_strided.sharding.plan.request import Sharded
from dtensor_strided.sharding.plan.strategy import local_sharding, nearest_sharding


def sharded(size, mesh, *cuts):
    return Sharded(Layout.contiguous(size), Sharding(mesh, tuple(Cut(*cut) for cut in cuts)))


ROWS = sharded((8, 6), (2,), (0, 0))
COLUMNS = sharded((8, 6), (2,), (0, 1))
GRID = sharded((8, 6), (2, 2), (0, 0), (1, 1))
FSDP_OVER_TP = sharded((8, 6), (2, 2), (0, 0, 2), (1, 0))


@pytest.mark.parametrize(
    ("root", "target", "cuts"),
    [
        (ROWS, Layout((8,), (6,), 2), [(0, 0, 1)]),
        (ROWS, Layout((4, 6), (12, 1)), [(0, 0, 1)]),
        (ROWS, Layout((4, 3, 8), (1, 1, 6)), [(0, 2, 1)]),
        (ROWS, Layout((48,), (1,)), [(0, 0, 1)]),
        (ROWS, Layout((1, 6), (6, 1)), [(0, 0, 1)]),
        (COLUMNS, Layout((48,), (1,)), [(0, 0, 8)]),
        (COLUMNS, Layout((6,), (7,)), [(0, 0, 1)]),
        (GRID, Layout((48,), (1,)), [(0, 0, 1), (1, 0, 4)]),
        (FSDP_OVER_TP, Layout((48,), (1,)), [(0, 0, 2), (1, 0, 1)]),
        (FSDP_OVER_TP, Layout((2, 4, 6), (24, 6, 1)), [(0, 1, 1), (1, 0, 1)]),
        (ROWS, Layout((7, 6), (6, 1), 6), None),
        (ROWS, Layout((6, 6, 3), (6, 1, 6)), None),
    ],
)
def test_local_sharding(root, target, cuts):
    found = local_sharding(root, target)
    assert (found and list(found.cuts)) == cuts


def test_windows_are_cut_along_the_dim_that_slides():
    assert nearest_sharding(ROWS, Layout((3, 6, 6), (6, 1, 6))).cuts == (Cut(0, 2),)


def test_a_single_element_is_not_cut():
    assert nearest_sharding(ROWS, Layout((1, 1), (1, 1), 40)).cuts == ()


@pytest.mark.parametrize(
    ("dim", "target"),
    [
        (0, Layout((2**20, 5), (2**20, 3), 7)),
        (0, Layout((2**19, 2**20), (2**21, 1))),
        (0, Layout((2**40,), (1,))),
        (1, Layout((2**40,), (1,))),
        (1, Layout((2**20,), (2**20 + 1,))),
    ],
)
def test_ordinary_views_are_judged_without_visiting_the_ranks(dim, target, monkeypatch):
    visits, holding = [], Sharded.holding
    monkeypatch.setattr(Sharded, "holding", lambda *args: visits.append(args) or holding(*args))
    assert local_sharding(sharded((2**20, 2**20), (16384,), (0, dim)), target) is not None
    assert len(visits) < 5
