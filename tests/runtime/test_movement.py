import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils._python_dispatch import TorchDispatchMode

from dtensor_strided.runtime.layouts import layout_of
from dtensor_strided.runtime.specs import make_spec
from dtensor_strided.sharding.layout import Layout
from dtensor_strided.tensor.wrapper import wrap
from tests.cases import table
from tests.harness import Collectives, assert_same, on_ranks

VIEWS = {
    "row": lambda t: t[7],
    "rows": lambda t: t[2:6],
    "diagonal": lambda t: t.diagonal(),
    "windows": lambda t: t.unfold(0, 3, 1),
    "windows with gaps": lambda t: t.unfold(0, 2, 3),
    "windows wider than a shard": lambda t: t.unfold(0, 8, 1),
    "windows over both dims": lambda t: t.as_strided((8, 2, 3, 4), (7, 2, 7, 1)),
    "expanded": lambda t: t.as_strided((4, 9, 7), (0, 7, 1), 7),
    "tangled": lambda t: t.as_strided((9, 5, 4), (5, 3, 2), 1),
    "listed": lambda t: t.as_strided((8, 2, 2, 2), (1, 13, 20, 29)),
}


@on_ranks(4)
@table("view", VIEWS)
def test_only_missing_elements_move_and_each_once(world, view):
    plain = world.numbered(10, 7)
    grid = DeviceMesh(world.device, [[0, 1], [2, 3]], mesh_dim_names=("rows", "columns"))
    grid._flatten()
    for placing in (([Shard(0)],), ([Shard(1)],), ([Shard(0), Shard(1)], grid)):
        x = world.place(plain, *placing)
        with Collectives() as sent:
            result = view(x)
        needed = result.to_local().unique()
        if view is VIEWS["tangled"] and len(needed):  # it is served from the span that it covers
            needed = plain.flatten()[int(needed[0]) : int(needed[-1]) + 1]
        missing = torch.isin(needed, x.to_local(), invert=True).sum()
        assert sent.count <= 1 and sent.bytes_received == missing * 8
        if missing and view is not VIEWS["listed"]:
            assert result.to_local().untyped_storage().nbytes() == needed.numel() * 8
        assert_same(result, view(plain))


@on_ranks(2)
@pytest.mark.smoke
def test_every_dtype(world):
    names = "bool uint8 int16 uint16 bfloat16 complex64 float8_e4m3fn float8_e5m2"
    for dtype in (getattr(torch, name) for name in names.split()):
        plain = (world.numbered(10, 7) % 3).to(dtype)
        x = DTensor.from_local(plain.chunk(2)[world.rank], world.mesh(), [Shard(0)])
        for view in (lambda t: t[7, :1], VIEWS["diagonal"], VIEWS["tangled"], VIEWS["listed"]):
            got = view(x)
            want = view(plain)
            if got.placements[0].is_shard():
                want = want.chunk(2, got.placements[0].dim)[world.rank]
            assert got.dtype == dtype
            assert torch.equal(got.to_local().to(torch.complex64), want.to(torch.complex64))


@on_ranks(4)
def test_a_grid_with_no_group_of_its_own_routes_dim_by_dim(world):
    plain = world.numbered(10, 7)
    x = world.place(plain, [Shard(0), Shard(1)], world.mesh(2, 2))
    for view in VIEWS.values():
        assert_same(view(x), view(plain))
    with Collectives() as sent:
        part = x.as_strided((8, 5), (7, 1), 16)
    assert sent.count == 2
    part.neg_(), plain[2:, 2:].neg_()
    assert_same(x, plain)


@on_ranks(4)
def test_a_mesh_whose_ranks_are_in_another_order(world):
    plain = world.numbered(10, 7)
    mesh = DeviceMesh(world.device, [[0, 2], [1, 3]])
    x = world.place(plain, [Shard(0), Shard(1)], mesh)
    assert torch.equal(x.diagonal().to_local(), plain.diagonal())


@on_ranks(4)
def test_only_the_mesh_dim_that_is_crossed_communicates(world):
    x = world.place(world.numbered(10, 8), [Shard(0), Shard(1)], world.mesh(2, 2))
    with CommDebugMode() as debug:
        rows = x[4:6]
    assert debug.get_total_counts() == 1 and rows.placements == (Replicate(), Shard(1))


class Devices(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen, self.ops = set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(cls, DTensor) for cls in types):
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        self.ops.add(func.overloadpacket.__name__)
        # An index list is made on the host, and then copied over.
        copies_index = func.overloadpacket is torch.ops.aten.to and args[0].dtype == torch.int64
        if func.namespace != "prim" and "lift_fresh" not in func.name() and not copies_index:
            leaves = torch.utils._pytree.tree_leaves((args, result))
            self.seen |= {t.device.type for t in leaves if isinstance(t, torch.Tensor)}
        return result


@pytest.mark.skipif(
    not torch.backends.cuda.is_built(), reason="even fake CUDA tensors need a CUDA build of torch"
)
@on_ranks(2)
@table("view", VIEWS)
def test_buffers_and_indices_are_on_the_tensors_device(world, view):
    spec = make_spec(world.mesh(), (Shard(0),), Layout.contiguous((10, 7)), torch.float32)
    request = layout_of(view(torch.empty(10, 7)))
    with FakeTensorMode():
        x = wrap(torch.empty(5, 7, device="cuda"), spec)
        with Devices() as devices:
            result = x.as_strided(*request)
            result.fill_(1)
    assert result.device.type == "cuda" and devices.seen == {"cuda"}
    assert not devices.ops & {"_local_scalar_dense", "nonzero", "_unique2"}
