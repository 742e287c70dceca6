import time
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from dtensor_strided.sharding.layout import Layout
from dtensor_strided.sharding.solver.chain import ALL, replay
from dtensor_strided.sharding.solver.search import MAX_DIMS, solve

from .views import dense_layouts, reachable, single_steps, views_of

BASIC = frozenset({"view", "slice", "permute"})
seeded = settings(derandomize=True, deadline=None, max_examples=100)


def dense(*size):
    return Layout.contiguous(size)


def significant(layout):
    return layout.size, [s for n, s in layout.dims if n > 1], layout.offset


def solved(source, target, ops=ALL):
    chain = solve(source, target, ops)
    assert chain is not None, (source, target)
    assert significant(replay(chain, source)) == significant(target)
    assert {step.name for step in chain} <= ops
    return chain


def addresses(layout):
    return {
        layout.offset + sum(i)
        for i in product(*([k * s for k in range(n)] for n, s in layout.dims))
    }


@pytest.mark.parametrize("stepped, count", [(False, 26), (True, 54)])
def test_the_published_counts_for_ten_elements(stepped, count):
    views = reachable(dense(10), BASIC, stepped, shortest=2)
    assert len({(view.size, view.stride) for view in views}) == count
    assert all(solve(dense(10), view, BASIC) is not None for view in views)


def test_a_restricted_solver_finds_exactly_what_the_enumeration_does():
    views = reachable(dense(12), BASIC)
    for size, stride in product(product(range(2, 7), repeat=2), product(range(1, 11), repeat=2)):
        for target in (Layout(size, stride, offset) for offset in range(10)):
            if stride[0] > stride[1]:
                assert (solve(dense(12), target, BASIC) is not None) == (target in views), target


SOURCES = [
    dense(3, 4),
    Layout((3, 4), (1, 3), 2),
    Layout((3, 5), (6, 1)),  # a stepped slice makes the dims adjacent
    Layout((2, 6), (7, 1)),  # so does a diagonal
    Layout((2, 3, 3), (12, 3, 1), 1),
    Layout((2, 2, 2), (7, 4, 1)),
    Layout((4, 3), (5, 2)),
    Layout((3, 3), (3, 2)),  # interleaved
    Layout((4, 3), (1, 1)),  # overlapping
    Layout((3, 4), (0, 2), 1),
]


@pytest.mark.parametrize("source", SOURCES, ids=str)
@pytest.mark.parametrize("ops", [ALL, BASIC], ids=["all", "basic"])
def test_every_enumerated_view_is_found(source, ops):
    views = reachable(source, ops, most=18)
    assert len(views) > 10
    for view in views:
        solved(source, view, ops)


@pytest.mark.parametrize("source", [dense(12), dense(2, 1, 6), Layout((2, 3, 2), (1, 4, 2), 1)])
def test_a_dense_source_serves_exactly_the_requests_within_its_bounds(source):
    for size, stride in product(product(range(1, 5), repeat=2), product(range(7), repeat=2)):
        for target in (Layout(size, stride, offset) for offset in (-1, 0, 1, 4)):
            inside = source.offset <= target.offset and target.last <= source.last
            assert (solve(source, target) is not None) == inside, target


@pytest.mark.parametrize("source", SOURCES[2:7], ids=str)
def test_a_gap_is_never_read(source):
    held = addresses(source)
    for m, t, u, offset in product((2, 3), range(1, 9), range(4), range(4)):
        target = Layout((m, 2), (t, u), offset)
        if not addresses(target) <= held:
            assert solve(source, target) is None, target


@seeded
@given(st.data(), st.sampled_from([st.integers(1, 12), st.sampled_from([6, 10**4, 10**4 + 7])]))
def test_a_view_of_a_view_is_found(data, sizes):
    source = data.draw(views_of(data.draw(dense_layouts(sizes)), longest=3))
    assert solve(source, data.draw(views_of(source))) is not None


@pytest.mark.parametrize(
    "ops",
    [BASIC, ALL - {"select"}, ALL - {"view"}, ALL - {"diagonal"}, {"view", "select", "permute"}],
    ids=lambda ops: "+".join(sorted(ops)),
)
@settings(seeded, max_examples=40)
@given(data=st.data())
def test_a_view_made_with_some_ops_is_found_with_them(ops, data):
    source = data.draw(views_of(data.draw(dense_layouts()), longest=2))
    chain = solved(source, data.draw(views_of(source, ops)), ops)
    assert {step.name for step in chain} <= ops


@pytest.mark.parametrize("source", [*SOURCES, dense(), dense(1, 3, 1), dense(2, 0, 3)], ids=str)
def test_one_step_gets_one_step(source):
    assert solve(source, source) == ()
    for step in single_steps(source):
        target = step.apply(source)
        assert len(solved(source, target, {step.name})) <= 1, step
        chain = solved(source, target)
        if step.name == "unfold" and len(chain) > 1:
            assert all(other.name != "unfold" for other in chain), step
        else:
            assert len(chain) <= 1, step


@pytest.mark.parametrize(
    "source, target, spelling",
    [
        (dense(8, 6), Layout((8,), (6,), 2), "[:, 2]"),
        (dense(8, 6), Layout((8, 4, 3), (6, 1, 1)), ".unfold(1, 3, 1)"),
        (dense(8, 6), Layout((2, 8, 3), (0, 6, 1)), "[:, 0:3].expand(2, 8, 3)"),
        (dense(8, 6), Layout((1, 2), (6, 1), 13), "[:, 1:3][2:3]"),
        (dense(8, 6), Layout((0, 2), (6, 1), 13), "[:, 1:3][2:4][0:0]"),
        # Merged late and little.
        (dense(8, 6), Layout((3, 4), (4, 1), 6), "[1:3].view(3, 4)"),
        (dense(4, 6, 5), Layout((4, 10), (30, 1), 5), "[:, 1:3].view(4, 10)"),
        (dense(4, 6, 5), Layout((4, 7), (30, 1), 2), ".view(4, 30)[:, 2:9]"),
        (dense(4, 6, 5), Layout((24, 2), (5, 1), 1), "[:, :, 1:3].view(24, 2)"),
        (Layout((3, 5), (6, 1)), Layout((7,), (2,), 2), "[:, 0:5:2].view(9)[1:8]"),
        # Unfold comes last, but before merging a dim that is taken whole.
        (dense(8, 6), Layout((8, 2, 2), (6, 3, 1)), ".view(8, 2, 3)[:, :, 0:2]"),
        (dense(6), Layout((2, 2), (4, 1)), ".view(3, 2)[0:3:2]"),
        (dense(8, 7), Layout((8, 2, 2), (7, 5, 1)), ".unfold(1, 2, 5)"),
        (dense(8), Layout((2, 2), (5, 2)), ".view(2, 2, 2).diagonal(0, 0, 2).permute(1, 0)"),
    ],
)
def test_the_plainest_chain_is_chosen(source, target, spelling):
    assert "".join(map(str, solved(source, target))) == spelling


def test_a_dim_that_is_taken_whole_is_not_merged():
    source, layout = dense(4, 6, 5), dense(4, 6, 5)
    for step in solved(source, Layout((3, 6, 2), (31, 5, 1))):
        layout = step.apply(layout)
        assert (6, 5) in layout.dims


@pytest.mark.parametrize("source", [dense(), dense(4, 3), dense(0), Layout((3, 0), (4, 4), 1)])
def test_an_empty_view_can_have_any_geometry_from_the_sources_offset_on(source):
    for size in [(0,), (0, 0), (3, 0), (0, 1), (2, 0, 5)]:
        for stride, offset in product(product((0, 1, 7), repeat=len(size)), (0, 2, 50)):
            chain = solve(source, Layout(size, stride, offset))
            assert (chain is not None) == (offset >= source.offset), (size, stride, offset)


def test_an_empty_source_has_no_elements_to_give():
    assert solve(dense(3, 0), dense()) is None


@pytest.mark.parametrize(
    "source, target, found",
    [
        (dense(10**6, 10**6), Layout((10**5, 10**5, 7), (10**6 + 3, 999_983, 0), 12_345), True),
        (Layout((10**6, 10**6 - 1), (10**6, 1)), Layout((10**11,), (2,), 4), True),
        (Layout((10**6, 10**6 - 1), (10**6, 1)), Layout((10**11,), (1,)), False),
        (Layout((10**6,) * 2, (10**6 + 1, 10**6)), Layout((), (), 5 * 10**11 + 7), True),
        (Layout((5, 446, 3179), (128, 5, 1)), Layout((5, 2, 223, 3179), (128, 1115, 5, 1)), True),
        (Layout((1669, 922_804), (128, 1)), Layout((835, 900_000, 9), (256, 1, 1280)), True),
        (dense(*[3] * 12), Layout((2,) * 12, tuple(range(1000, 13_000, 1000)), 77), True),
        (Layout((3,) * 12, tuple(range(20, 44, 2))), Layout((2,) * 12, (24,) * 12, 301), False),
        (Layout((3,) * 12, tuple(range(20, 44, 2))), Layout((3,) * 12, (22,) * 12, 100), False),
        (dense(*[2] * 60), Layout((2,) * 60, (1,) * 60, 5), True),
    ],
)
def test_cost_does_not_grow_with_elements_or_explode_with_dims(source, target, found):
    start = time.process_time()
    assert (solve(source, target) is not None) == found
    assert time.process_time() - start < 2


def test_too_many_dims_are_not_searched():
    assert solve(dense(), dense(*[1] * MAX_DIMS)) is not None
    assert solve(dense(), dense(*[1] * (MAX_DIMS + 1))) is None


SYMBOLIC = {
    "rows": lambda a, b, c: (dense(a, b), Layout((a - c, b), (b, 1), c * b)),
    "window": lambda a, b, c: (dense(a, b), Layout((b - 1, a - 2), (1, b), 2 * b + 1)),
    "stepped": lambda a, b, c: (dense(a, b), Layout(((a + 1) // 2, b - 1), (2 * b, 1), 1)),
    "merged": lambda a, b, c: (dense(a, b, c), Layout((a - 1, b * c), (b * c, 1), b * c)),
    "split": lambda a, b, c: (dense(a * b), Layout((a, b - 1), (b, 1), 1)),
    "unfolded": lambda a, b, c: (dense(a, b), Layout((a, b - 3, 3), (b, 1, 1), 1)),
    "diagonal": lambda a, b, c: (dense(a, b), Layout((a - 1,), (b + 1,), b)),
    "expanded": lambda a, b, c: (Layout((a, b), (2 * b, 1), c), Layout((c, b), (0, 1), c + 2 * b)),
}


@pytest.mark.parametrize("case", SYMBOLIC)
def test_a_symbolic_request_gives_a_chain_that_holds_for_other_sizes(case):
    env = ShapeEnv()
    symbols = [
        env.create_symintnode(
            env.create_symbol(n, ConstantSource(name), DimDynamic.DYNAMIC), hint=n
        )
        for name, n in {"a": 11, "b": 17, "c": 3}.items()
    ]
    chain = solve(*SYMBOLIC[case](*symbols))
    other = {symbol.node.expr: n for symbol, n in zip(symbols, (20, 31, 5), strict=True)}
    assert not env.replacements
    assert all(guard.expr.subs(other) for guard in env.guards)

    def concrete(value):
        if isinstance(value, tuple):
            return tuple(map(concrete, value))
        return value if isinstance(value, int) else int(value.node.expr.subs(other))

    chain = [type(s)(*(concrete(getattr(s, name)) for name in s.__slots__)) for s in chain]
    source, target = SYMBOLIC[case](*other.values())
    assert replay(chain, source).same_as(target)
