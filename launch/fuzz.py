"""Runs random programs of views, writes, gradients and compile against plain tensors.

    launch/run.sh fuzz --ranks 4 --seconds 60

A failure is printed as a small program that reproduces it, and ends the run with status 1.
"""

import argparse
import gc
import logging
import os
import pprint
import sys
import tempfile
import time
import traceback
from itertools import count

import devices
import torch
import torch.distributed as dist
from fuzzing import alone, programs, runner

import dtensor_strided as ds

_REPRODUCTION = """\
# Save this as launch/failure.py and start it with torchrun on {ranks} ranks.
import torch.distributed
from fuzzing.programs import Program
from fuzzing.runner import run

torch.distributed.init_process_group("gloo")
run({program})
"""


def reproduction(program: programs.Program) -> str:
    return _REPRODUCTION.format(ranks=dist.get_world_size(), program=pprint.pformat(program))


def fuzz(options: argparse.Namespace) -> bool:
    start = shown = time.monotonic()
    shares = programs.Shares(*(getattr(options, name) for name in programs.Shares._fields))
    loner = alone.Loner(options.patience)
    for done in count(1):
        program = programs.random_program(options.seed * 10**9 + done, runner.meshes(), shares)
        try:
            runner.run(program, loner)
        except Exception:
            print(f"\n{traceback.format_exc()}\n{reproduction(program)}", flush=True)
            return False
        now = time.monotonic()
        over = torch.tensor(done == options.programs or now - start > options.seconds)
        if done % 10 == 0 or done == options.programs:
            dist.broadcast(over, src=0)
            if dist.get_rank() == 0 and (over or now - shown > 5):
                shown, end = now, "\n" if over or not sys.stdout.isatty() else "\r"
                print(f"{done} programs right in {now - start:.0f} s", end=end, flush=True)
            if over:
                break
    return True


def _rank(rank: int, options: argparse.Namespace, folder: str) -> None:
    torch.set_num_threads(1)
    device = devices.join(
        options.device,
        rank,
        init_method=f"file://{folder}/store",
        rank=rank,
        world_size=options.ranks,
        timeout=alone.TIMEOUT,
    )
    if device != "cpu":  # setting it costs every call a little
        torch.set_default_device(device)
    ds.enable()  # once, so that each program's own settings are quick to switch to
    logging.disable(logging.WARNING)  # torch's advice on speed would bury the progress line
    gc.freeze()  # or the collector walks all of torch again and again
    if not fuzz(options):
        os._exit(1)
    dist.barrier()  # Gloo aborts a process that exits while it is still freeing a message.
    dist.destroy_process_group()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=60, help="the time budget")
    parser.add_argument("--programs", type=int, help="stop after this many")
    parser.add_argument("--ranks", type=int, default=4)
    for name, share in programs.Shares._field_defaults.items():
        parser.add_argument(f"--{name}", type=float, default=share, help="a share of the programs")
    parser.add_argument("--patience", type=float, default=0.2, help="of a rank that is alone, in s")
    devices.add_option(parser)
    options = parser.parse_args()
    if reason := devices.shortage(options.device, options.ranks):
        parser.error(reason)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.spawn(_rank, (options, folder), nprocs=options.ranks)
        except torch.multiprocessing.ProcessExitedException:
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
