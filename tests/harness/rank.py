"""One rank of a pool: a pytest session that runs the tests it is sent.

Each rank collects the test for itself, so parameters need not pickle, and fixtures, marks and
assertion rewriting work as they do under torchrun.
"""

import faulthandler
import gc
import importlib
import multiprocessing
import os
import signal
import sys
import threading
from pathlib import Path
from typing import NamedTuple

import pytest
import torch.distributed as dist
from _pytest.runner import runtestprotocol

from launch.loopback import LOOPBACK_ENV

from . import group

STARTED = "started"
DUMP_STACK = signal.SIGUSR1


class Request(NamedTuple):
    file: Path
    name: str
    tmp_path: Path


class Verdict(NamedTuple):
    outcome: str  # passed, skipped, xfailed, failed or stopped
    detail: str = ""


def main(pipe, rank, size, device, folder, pytest_args):
    threading.Thread(target=_end_with_parent, daemon=True).start()
    output = _append_to(folder / f"{rank}.out")
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdout.reconfigure(line_buffering=True)
    stack = _append_to(folder / f"{rank}.stack")
    faulthandler.enable(stack, all_threads=False)
    faulthandler.register(DUMP_STACK, stack, all_threads=True)
    os.environ.update(LOOPBACK_ENV)
    os.environ.pop("PYTEST_ADDOPTS", None)
    importlib.import_module("tests.harness.warm")  # in case the fork server could not
    gc.freeze()  # or the collector walks all of torch again and again
    store = dist.FileStore(str(folder / "store"), size)
    group.join(device, rank, store=store, rank=rank, world_size=size)
    pytest.main(pytest_args, plugins=[PoolRank(pipe)])


def _append_to(path):
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)


def _end_with_parent():
    multiprocessing.parent_process().join()
    os._exit(1)


class PoolRank:
    """The plugin that replaces pytest's own collection and loop."""

    def __init__(self, pipe):
        self._pipe = pipe
        self._collected = {}
        self._collection_error = ""
        self._verdict = None
        self._request = None

    def shared_folder(self):
        return self._request.tmp_path

    def pytest_configure(self, config):
        config.stash[group.THIS_RANK] = self

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self):
        return True

    def pytest_collectreport(self, report):
        if report.failed:
            self._collection_error = report.longreprtext

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        while True:
            self._request = self._pipe.recv()
            item = self._find(session, self._request)
            self._pipe.send(STARTED)
            self._pipe.send(self._run(item))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call):
        report = yield
        # Goes by the exception: an unexpected pass is for the session that sent the test to judge.
        if call.excinfo and self._verdict.outcome != "failed":
            if hasattr(report, "wasxfail"):
                self._verdict = Verdict("xfailed", report.wasxfail)
            elif report.skipped:
                self._verdict = Verdict("skipped", str(call.excinfo.value))
            else:
                self._verdict = Verdict("failed", report.longreprtext)
        return report

    def _find(self, session, request):
        if request.file not in self._collected:
            items = session.perform_collect([str(request.file)])
            self._collected[request.file] = {name_of(item): item for item in items}
        return self._collected[request.file].get(request.name)

    def _run(self, item):
        if item is None:
            why = self._collection_error or "Its id must be the same in every process."
            return Verdict("failed", f"The rank did not collect {self._request.name}.\n{why}")
        self._verdict = Verdict("passed")
        # The hook's wrappers apply warning filters and assertion diffs.
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        return self._verdict

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item):
        runtestprotocol(item, log=False)
        return True


def name_of(item):
    """What identifies a test within its file, wherever pytest was started."""
    return item.getmodpath() if isinstance(item, pytest.Function) else item.name
