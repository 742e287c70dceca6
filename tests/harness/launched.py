"""The plugin for a session that torchrun started: this process is one of the ranks.

Ranks that fall out of step cannot be replaced here, so the first failure ends the run.
"""

import faulthandler
import importlib
import io
import itertools
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
import torch.distributed as dist

from launch import devices

from . import group
from .cases import timeout_of, world_size_of


class Launched:
    def __init__(self, config):
        self._config = config
        self._stderr = os.dup(2)  # Out of reach of pytest's capture.
        # When one rank fails torchrun ends the others, which then show where they were.
        faulthandler.register(signal.SIGTERM, self._stderr, chain=True)
        self._store, self._rank, self._size = next(dist.rendezvous("env://"))
        self._keys = (f"harness/{n}" for n in itertools.count())
        self._folders = []
        config.stash[group.THIS_RANK] = self
        if not devices.shortage(config.option.device, int(os.environ["LOCAL_WORLD_SIZE"])):
            group.join(
                config.option.device,
                int(os.environ["LOCAL_RANK"]),
                store=dist.PrefixStore("group", self._store),
                rank=self._rank,
                world_size=self._size,
            )

    def shared_folder(self):
        key = next(self._keys)
        if self._rank == 0:
            self._folders.append(tempfile.mkdtemp(dir=self._config.option.shared_tmp))
            self._store.set(key, os.path.abspath(self._folders[-1]))
        return Path(self._store.get(key).decode())

    def pytest_configure(self, config):
        if self._rank:  # Rank 0 speaks for all, until one fails.
            config.pluginmanager.unregister(name="terminalreporter")
            silent = pytest.TerminalReporter(config, io.StringIO())
            config.pluginmanager.register(silent, "terminalreporter")

    def pytest_collection_modifyitems(self, config, items):
        config.hook.pytest_deselected(items=[i for i in items if world_size_of(i) != self._size])
        items[:] = [item for item in items if world_size_of(item) == self._size]

    def pytest_collection_finish(self):
        importlib.import_module("tests.harness.warm")
        self._meet("collected")  # A slow start must not count towards the first test's timeout.

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        seconds = timeout_of(item) + self._rank / 2  # Stacks printed at once would be jumbled.
        faulthandler.dump_traceback_later(seconds, exit=True, file=self._stderr)
        try:
            return (yield)
        finally:
            faulthandler.cancel_dump_traceback_later()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report):
        if report.failed:
            text = "\n".join([report.longreprtext, report.capstdout, report.capstderr]).rstrip()
            print(f"\nrank {self._rank} failed {report.nodeid}\n{text}", file=sys.stderr)
            sys.stderr.flush()
            os._exit(1)  # A clean exit could wait for a collective. torchrun ends the others.
        if report.when == "teardown":
            self._meet(report.nodeid)

    def pytest_unconfigure(self):
        self._meet("done")  # Lets rank 0 finish its summary before any rank exits.
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)
        if dist.is_initialized():
            dist.destroy_process_group()

    def _meet(self, place):
        """A barrier on the store, which a test's stray collective cannot be paired with."""
        key = f"{next(self._keys)}/{place}"
        if self._store.add(key, 1) == self._size:
            self._store.set(f"{key}/all", "")
        self._store.wait([f"{key}/all"])
