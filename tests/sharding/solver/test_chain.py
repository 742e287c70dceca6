from itertools import product

import pytest
import torch

from dtensor_strided.runtime.layouts import layout_of, run_chain
from dtensor_strided.sharding.layout import Layout
from dtensor_strided.sharding.solver.chain import (
    ALL,
    Diagonal,
    Expand,
    Permute,
    Select,
    Slice,
    Unfold,
    View,
    replay,
)

LAYOUTS = [
    Layout((), (), 2),
    Layout((1,), (7,), 1),
    Layout((4,), (3,), 1),
    Layout((2, 3), (3, 1)),
    Layout((2, 3), (1, 2), 4),
    Layout((2, 2), (0, 0)),
    Layout((3, 2), (1, 1)),
    Layout((2, 1, 2), (4, 9, 2), 3),
    Layout((2, 1, 3), (5, 1, 1)),
    Layout((0, 3), (7, 2), 5),
]
SIZES = [size for ndim in range(4) for size in product((0, 1, 2, 3, 4, 6), repeat=ndim)]
STEPS = {
    "view": [View(size) for size in SIZES],
    "permute": [Permute(dims) for ndim in range(4) for dims in product(range(3), repeat=ndim)],
    "slice": [Slice(*args) for args in product(range(3), (0, 1, 5), (0, 2, 5), range(3))],
    "select": [Select(*args) for args in product(range(4), range(5))],
    "expand": [Expand(size) for size in SIZES if 6 not in size],
    "unfold": [Unfold(*args) for args in product(range(3), range(5), range(3))],
    "diagonal": [Diagonal(*args) for args in product(range(-3, 4), range(3), range(3))],
}


@pytest.mark.parametrize("name", sorted(ALL))
def test_each_step_mirrors_torch(name):
    for layout, step in product(LAYOUTS, STEPS[name]):
        x = torch.arange(30).as_strided(*layout)
        try:
            expected = layout_of(run_chain((step,), x))
        except (RuntimeError, IndexError, ValueError):
            expected = None
        assert step.name == name
        assert step.apply(layout) == expected, (layout, step)
        if expected is not None:
            assert layout_of(eval(f"x{step}", {"x": x})).same_as(expected), (layout, step)


@pytest.mark.parametrize(
    "step",
    [
        View((-2, -3)),
        Permute((-1, 0)),
        Slice(-1, 0, 1),
        Slice(0, -1, 2),
        Select(0, -1),
        Expand((-1, 2, 3)),
        Unfold(-1, 2, 1),
        Diagonal(0, 0, -1),
    ],
    ids=repr,
)
def test_negative_arguments_are_refused(step):
    assert step.apply(Layout.contiguous((2, 3))) is None


def test_replay_stops_at_a_refused_step():
    source, chain = Layout.contiguous((2, 3)), (Permute((1, 0)), View((6,)), Select(0, 0))
    assert replay(chain[:0], source) == source
    assert replay(chain[:1], source) == Layout((3, 2), (1, 3))
    assert replay(chain, source) is None
