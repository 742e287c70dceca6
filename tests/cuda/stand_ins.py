"""On `--device cpu`, stand-ins for CUDA's streams and graphs. On a GPU, the real ones."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dtensor_strided as ds
from dtensor_strided.runtime import cuda

wait_tensor = torch.ops._c10d_functional.wait_tensor.default


class FakeStream:
    current = None

    def __init__(self):
        self.waited_for = []

    def wait_stream(self, other):
        assert not FakeGraph.capturing or other is self, "a capture cannot wait for outside work"
        self.waited_for.append(other)

    def __enter__(self):
        self._outer, FakeStream.current = FakeStream.current, self

    def __exit__(self, *exception):
        FakeStream.current = self._outer


class FakeGraph(TorchDispatchMode):
    """Like a CUDA graph, it writes nothing when it captures, and replays into the same memory."""

    capturing = False

    def capture_begin(self):
        self.calls, FakeGraph.capturing = [], True
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        FakeGraph.capturing = False

    def replay(self):
        for op, args, kwargs, results in self.calls:
            for old, new in zip(results, tree_leaves(op(*args, **kwargs)), strict=False):
                old.data.copy_(wait_tensor(new))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(issubclass(cls, torch.distributed.tensor.DTensor) for cls in types):
            return NotImplemented
        assert func is not torch.ops.aten._local_scalar_dense.default, "a capture cannot wait"
        if func._schema.is_mutable and type(args[0]) is torch.Tensor and not args[0].is_meta:
            # Through `data`, a replay leaves version counters alone, as a real one does.
            self.calls.append((func, (args[0].data, *args[1:]), kwargs, []))
            return args[0]
        result = func(*args, **kwargs)
        results = [t for t in tree_leaves(result) if type(t) is torch.Tensor and not t.is_meta]
        if results and not (func.is_view or func is wait_tensor or "empty" in func.name()):
            self.calls.append((func, args, kwargs, results))
        return result


@pytest.fixture
def faked(world, monkeypatch):
    """Whether the stand-ins are in use."""
    if world is None or world.device == "cuda":
        yield False
        return
    ds.disable()
    monkeypatch.setattr(FakeStream, "current", FakeStream())
    monkeypatch.setattr(torch.cuda, "Stream", FakeStream)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeGraph)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: FakeGraph.capturing)
    monkeypatch.setattr(cuda, "current_stream", lambda tensor: FakeStream.current)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda t, stream: None, raising=False)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.detach, raising=False)
    with ds.enable():
        yield True


@pytest.fixture
def capture(faked):
    """`with capture() as graph:`, as `torch.cuda.graph` would have it."""

    @contextmanager
    def captured():
        graph = torch.cuda.CUDAGraph()
        if not faked:
            with torch.cuda.graph(graph):
                yield graph
            return
        with FakeStream():
            graph.capture_begin()
            try:
                yield graph
            finally:
                graph.capture_end()

    return captured


@pytest.fixture
def gpu(request):
    if request.config.option.device == "cpu":
        pytest.skip("needs --device cuda or --device cuda:0")
