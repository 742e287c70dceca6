"""Runs a script under torchrun, as a user would."""

import os
import subprocess
import sys
from pathlib import Path

from launch import loopback

ROOT = Path(__file__).parents[2]


def torchrun(script, nproc, *args, timeout=300):
    """Run `script`, named from launch/ or from the checkout, and capture its output as text."""
    in_launch = ROOT / "launch" / script
    path = in_launch if in_launch.exists() else ROOT / script
    command = [sys.executable, "-P", loopback.__file__, f"--nproc-per-node={nproc}", path, *args]
    return run_in_checkout(command, timeout)


def run_in_checkout(command, timeout=300):
    """`subprocess.run`, with the checkout importable whether or not it is installed."""
    command = [str(part) for part in command]
    search = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHONPATH": search}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=ROOT, env=env, stdout=pipe, stderr=pipe, text=True) as child:
        try:
            stdout, stderr = child.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            child.terminate()  # Killing torchrun outright would orphan its ranks.
            stdout, stderr = child.communicate()
            raise TimeoutError(f"{command} ran for {timeout} s:\n{stdout}\n{stderr}") from None
    return subprocess.CompletedProcess(command, child.returncode, stdout, stderr)
