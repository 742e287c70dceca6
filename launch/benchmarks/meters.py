"""Counts the bytes that one call allocates and communicates. Neither depends on the machine."""

import json
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode


def peak_bytes(call: Callable[[], Any]) -> int:
    """The most bytes of tensors made by `call` that were alive at once, by torch's allocator."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(trace))
        events = json.loads(trace.read_text())["traceEvents"]
    live: dict[int, int] = {}
    peak = 0
    for event in sorted((e for e in events if e["name"] == "[memory]"), key=lambda e: e["ts"]):
        live[event["args"]["Addr"]] = max(event["args"]["Bytes"], 0)  # negative when freed
        peak = max(peak, sum(live.values()))
    return peak


class Traffic(TorchDispatchMode):
    """The bytes that this rank exchanges with the others, on a mesh of one dim."""

    def __init__(self) -> None:
        super().__init__()
        self.sent = self.received = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(cls, DTensor) for cls in types):
            return NotImplemented  # DTensor goes first, and its local ops come back here.
        if "c10d" in func.namespace:
            self._count(func.overloadpacket.__name__, args)
        return func(*args, **(kwargs or {}))

    def _count(self, name: str, args: Any) -> None:
        if name == "all_to_all_single":
            data, received, sent, _ = args
            row, me = math.prod(data.shape[1:]) * data.element_size(), dist.get_rank()
            self.sent += (sum(sent) - sent[me]) * row
            self.received += (sum(received) - received[me]) * row
        elif name in ("all_gather_into_tensor", "all_gather_single"):
            others = args[0].nbytes * (dist.get_world_size() - 1)
            self.sent += others
            self.received += others
        elif name == "batch_p2p_ops":
            for kind, tensor in zip(args[0], args[3], strict=True):
                self.sent += tensor.nbytes * (kind == "isend")
                self.received += tensor.nbytes * (kind == "irecv")
        elif name == "send":
            self.sent += sum(tensor.nbytes for tensor in args[0])
        elif name == "recv_":
            self.received += sum(tensor.nbytes for tensor in args[0])
        elif not name.startswith(("wait_tensor", "_wrap_tensor")):
            raise NotImplementedError(f"cannot count the bytes of {name}")
