"""Ranks that run one case at a time, and are replaced when an op hangs or kills them."""

import gc
import logging
import multiprocessing
import os
import tempfile
import time
import warnings
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist

import dtensor_strided as ds

from . import trial
from .trial import Case, Verdict

_START_SECONDS = 300
_GRAVEST_FIRST = ["wrong", "raises", "right", "skipped"]

# Importing the table takes seconds, so ranks fork from a process that has. That process finds
# modules by the environment alone.
_SEARCHED = [os.path.dirname(os.path.dirname(__file__)), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _SEARCHED))
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, f"{__package__}.warm"])


class _OutOfStep(Exception):
    """Its arguments are those of a `Verdict`."""


class Pool:
    def __init__(self, size: int, stock: bool, patience: float) -> None:
        """Once a rank has answered, the others hang if they take `patience` seconds more."""
        self._size, self._stock, self._patience = size, stock, patience
        self._pipes: list[Connection] = []
        self._processes: list[Any] = []

    def run(self, case: Case) -> Verdict:
        if not self._processes:
            self._start()
        try:
            answers = self._ask(case)
            if isinstance(answers[0], bool):  # Each rank says whether the op raised.
                if len(set(answers)) > 1:
                    raise _OutOfStep("splits", f"whether each rank raised: {answers}")
                answers = self._ask("go on")
        except _OutOfStep as fault:
            self.close()
            return Verdict(*fault.args)
        verdict = min(answers, key=lambda answer: _GRAVEST_FIRST.index(answer.outcome))
        if verdict.outcome == "wrong":
            self.close()  # The ranks may have stopped comparing at different points.
        return verdict

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._pipes, self._processes = [], []

    def _start(self) -> None:
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self._size):
            ours, theirs = _CONTEXT.Pipe()
            args = theirs, rank, self._size, self._stock, self._folder.name
            self._processes.append(_CONTEXT.Process(target=_serve, args=args, daemon=True))
            self._processes[-1].start()
            theirs.close()
            self._pipes.append(ours)
        for pipe in self._pipes:
            if not pipe.poll(_START_SECONDS):
                raise TimeoutError("the ranks did not start")
            pipe.recv()

    def _ask(self, message: object) -> list[Any]:
        answers: dict[Any, Any] = {}
        deadline = time.monotonic() + 30 * self._patience  # Torch plans some ops for minutes.
        try:
            for pipe in self._pipes:
                pipe.send(message)
            while waiting := [pipe for pipe in self._pipes if pipe not in answers]:
                ready: list[Any] = wait(waiting, deadline - time.monotonic())
                if not ready:
                    raise _OutOfStep("hangs", f"the other ranks said {list(answers.values())}")
                answers.update((pipe, pipe.recv()) for pipe in ready)
                deadline = time.monotonic() + self._patience
        except (EOFError, OSError):
            raise _OutOfStep("crashes") from None
        return [answers[pipe] for pipe in self._pipes]


def _serve(pipe: Connection, rank: int, size: int, stock: bool, folder: str) -> None:
    def agree(raised: bool) -> None:
        pipe.send(raised)
        pipe.recv()

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    store = dist.FileStore(os.path.join(folder, "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    if not stock:
        ds.enable()  # once, so that each case's own level is quick to switch to
    gc.freeze()  # or the collector walks all of torch again and again
    pipe.send("ready")
    while True:
        pipe.send(trial.run(pipe.recv(), agree))
