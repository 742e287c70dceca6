"""A seeded part of the sweep of PyTorch's OpInfo table. `launch/run.sh sweep` runs all of it."""

import sys

import pytest

from tests.harness.scripts import run_in_checkout

SABOTAGE = """
import os, sys, time
import torch.distributed as dist
from torch.distributed.tensor import DTensor

sys.path.insert(0, "launch")
import dtensor_strided as ds
import sweep
from sweeping.samples import OPS

def sabotage(name, fault):
    op = OPS[name].op
    OPS[name].op = lambda t: fault(t) if isinstance(t, DTensor) else op(t)

sabotage("abs", lambda t: t.abs() + 1)
sabotage("cos", lambda t: time.sleep(600 * dist.get_rank()))
sabotage("exp", lambda t: os._exit(1))
sabotage("neg", lambda t: 1 / dist.get_rank())
sabotage("sin", lambda t: 1 / 0 if ds.is_enabled() else t.sin())
sabotage("tan", lambda t: 1 / 0)

if __name__ == "__main__":
    sys.exit(sweep.main())
"""


@pytest.mark.slow
def test_a_seeded_part_of_the_table():
    done = run_in_checkout([sys.executable, "launch/sweep.py", "--share=0.015"], timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " right" in done.stdout


@pytest.mark.slow
def test_it_names_each_kind_of_fault_and_goes_on(tmp_path):
    script = tmp_path / "sabotaged.py"
    script.write_text(SABOTAGE)
    options = ["--ranks=2", "--levels=default", "--variants=call", "--patience=3"]
    done = run_in_checkout([sys.executable, script, "--ops=abs|cos|exp|neg|sin|tan|tanh", *options])
    *faults, figure = done.stdout.splitlines()
    assert [fault.split()[:2] for fault in faults] == [
        ["wrong:", "abs"],
        ["hangs:", "cos"],
        ["crashes:", "exp"],
        ["splits:", "neg"],
        ["raises:", "sin"],
    ], done.stderr
    assert "1 has no rule, 1 right" in figure
    assert done.returncode == 1
