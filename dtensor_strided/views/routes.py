"""Makes the views that planned requests describe: in the base's own memory, or in a tied buffer."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor

from .. import specs
from ..layouts import layout_of
from ..local import view_at
from ..log import log_plan
from ..roots import Root, root_of, stored_local
from ..sharding.layout import Layout
from ..sharding.ownership import Coordinate
from ..sharding.request import Request, Sharded
from ..specs import Placements, Spec
from ..ties.kinds import Exchange, Reduction, crossed_mesh_dims, outside_mesh
from ..ties.tensor import make_view, tie_of
from ..ties.tie import Tie, refresh_soon


class Route(NamedTuple):
    request: Request
    crosses_ranks: bool
    # This rank's piece of the base, and of the view inside it; None if it is no view of it.
    local: tuple[Layout, Layout] | None


class Wanted(NamedTuple):
    route: Route
    spec: Spec
    offset: int


def route(base: Spec, base_offset: int, target: Layout, result: Spec) -> Route:
    view = Sharded(target, specs.sharding_of(result))
    return _route(Request(specs.sharded(base, base_offset), view), specs.coordinate(base))


def stand_in(source: DTensor, dense: Layout) -> Root:
    """`source` as a dense root of its own. Only its sizes and placements matter then."""
    return Root(specs.with_layout(source._spec, dense), stored_local(source), 0, tie_of(source))


def follow(source: DTensor, base: Root, wanted: Sequence[Wanted], addressed: bool) -> list[DTensor]:
    """Views of `source` out of `base`: its root if `addressed`, and else a stand-in for it."""
    found = [_alias(base, item.route) for item in wanted]
    ties = {
        at: Exchange(base, source, item.route.request, addressed)
        for at, item in enumerate(wanted)
        if found[at] is None
    }
    if ties:
        refresh_soon(list(ties.values()))
    root = root_of(source)
    views = []
    for at, (item, alias) in enumerate(zip(wanted, found, strict=True)):
        tie: Tie | None = ties.get(at, base.tie)
        local = ties[at].local() if alias is None else alias
        views.append(make_view(source, local, item.spec, item.offset, root, tie))
    return views


def rearranged(source: DTensor, dense: Layout, placements: Placements | None = None) -> DTensor:
    """All of `source` in a tied buffer with local strides like `dense`, and maybe other shards."""
    base = stand_in(source, dense)
    spec = specs.with_placements(source._spec, placements or source.placements)
    forced = route(base.spec, 0, dense, spec)._replace(local=None)
    return follow(source, base, [Wanted(forced, spec, layout_of(source).offset)], False)[0]


def reduced(source: DTensor, placements: Placements) -> DTensor:
    """All of `source` with Partial mesh dims replicated. It is the root of its own views."""
    layout, spec = layout_of(source), specs.with_placements(source._spec, placements)
    tie = Reduction(stand_in(source, Layout.contiguous(layout.size)), source, spec)
    refresh_soon([tie])
    root = Root(spec, tie.local(), layout.offset, tie)
    return make_view(source, root.local, spec, root.offset, root, tie)


@lru_cache(maxsize=4096)
def _route(request: Request, me: Coordinate | None) -> Route:
    crosses = any(crossed_mesh_dims(request))
    log_plan(request, crosses)
    if crosses or me is None or (inside := request.local_view(me)) is None:
        return Route(request, crosses, None)
    root, sharding = request.root
    return Route(
        request, False, (Layout.dense(sharding.local_size(root.size, me), root.order), inside)
    )


def _alias(base: Root, route: Route) -> torch.Tensor | None:
    if route.local is not None:
        return view_at(base.local, *route.local)
    if not route.crosses_ranks and not specs.in_mesh(base.spec):
        return outside_mesh(base.local, route.request.view.layout.ndim)
    return None
