"""Views of a sharded tensor, each checked against the same view of a plain tensor.

torchrun --standalone --nproc-per-node=2 launch/demo.py
"""

import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import dtensor_strided as ds

Program = Callable[[torch.Tensor], torch.Tensor]


def zero_two_rows(x: torch.Tensor) -> torch.Tensor:
    x[3:5].zero_()
    return x


def add_to_the_diagonal(x: torch.Tensor) -> torch.Tensor:
    x.as_strided((6,), (7,)).add_(100)
    return x


def write_after_viewing(x: torch.Tensor) -> torch.Tensor:
    rows = x[2:6]
    x.add_(1)
    return rows.clone()


PROGRAMS: dict[str, Program] = {
    "x.as_strided((8,), (6,), 2)": lambda x: x.as_strided((8,), (6,), 2),
    "x.as_strided((4, 6), (12, 1))": lambda x: x.as_strided((4, 6), (12, 1)),
    "x.as_strided((8, 4, 3), (6, 1, 1))": lambda x: x.as_strided((8, 4, 3), (6, 1, 1)),
    "x.as_strided((48,), (1,))": lambda x: x.as_strided((48,), (1,)),
    "x[:, 2:].as_strided((8, 2), (6, 1))": lambda x: x[:, 2:].as_strided((8, 2), (6, 1)),
    "x.as_strided((6, 3, 6), (6, 6, 1))": lambda x: x.as_strided((6, 3, 6), (6, 6, 1)),
    "x.unfold(0, 3, 1)": lambda x: x.unfold(0, 3, 1),
    "x[5]": lambda x: x[5],
    "x[3:5].zero_(); x": zero_two_rows,
    "x.as_strided((6,), (7,)).add_(100); x": add_to_the_diagonal,
    "v = x[2:6]; x.add_(1); v.clone()": write_after_viewing,
}
ROW = "{:<39} {:<10} {:<7} {:<15} {:<12} {}"


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def show(mesh: DeviceMesh, text: str, program: Program) -> bool:
    """Prints one row, and says whether every rank saw what a plain tensor gives."""
    plain = torch.arange(48.0, device=mesh.device_type).view(8, 6)
    sharded = distribute_tensor(plain.clone(), mesh, [Shard(0)])
    with CommDebugMode() as collectives:
        got = program(sharded)
    assert isinstance(got, DTensor)
    want = program(plain)

    same_values = torch.equal(got.full_tensor(), want)
    same_geometry = (got.stride(), got.storage_offset()) == (want.stride(), want.storage_offset())
    agreed = torch.tensor(int(same_values and same_geometry), device=mesh.device_type)
    dist.all_reduce(agreed, dist.ReduceOp.MIN)

    facts = tuple(got.shape), got.storage_offset(), repr(*got.placements)
    verdict = "same" if agreed else "DIFFERENT"
    say(ROW.format(text, *map(str, facts), collectives.get_total_counts(), verdict))
    return bool(agreed)


def main(device: str) -> int:
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    say(f"x is arange(48).view(8, 6), with its rows sharded over {mesh.size()} {device} ranks.\n")
    say(ROW.format("program", "size", "offset", "placement", "collectives", "plain tensor"))
    with ds.enable():
        wrong = sum(not show(mesh, text, program) for text, program in PROGRAMS.items())
    say(f"\n{len(PROGRAMS) - wrong} of {len(PROGRAMS)} match the plain tensor.")
    return 1 if wrong else 0


if __name__ == "__main__":
    from devices import launched  # launch/devices.py: --device, and the process group

    with launched() as arguments:
        status = main(arguments.device)
    sys.exit(status)
