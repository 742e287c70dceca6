"""A seeded slice of the fuzzer: random interleavings of views, writes, reads and gradients."""

import sys
from pathlib import Path

import pytest

from tests.harness import on_ranks

sys.path.append(str(Path(__file__).parents[1] / "launch"))

from fuzzing import programs, runner


@on_ranks(2, 3, 4, timeout=240)
def test_random_programs(world):
    if world.device != "cpu":
        pytest.skip("the fuzzer runs on gloo")
    shares = programs.Shares(compiled=0.01, gradients=0.3, alone=0.05, ops=0.2)
    for number in range(100 * world.size, 100 * world.size + 100):
        seed = number * programs.PER_TENSOR
        program = programs.random_program(seed, runner.meshes(), shares)
        try:
            runner.run(program)
        except Exception as error:
            error.add_note(repr(program))
            raise


@on_ranks(2)
def test_it_catches_stock_torchs_lost_write(world, monkeypatch):
    runner.ds.disable()
    monkeypatch.setattr(runner.ds, "enable", lambda **options: runner.torch.no_grad())
    lines = ["x[2:5].zero_()"]
    program = programs.Program((6, 4), "float64", (2,), ["Shard(0)"], "plain", lines=lines)
    with pytest.raises(AssertionError, match="should have"):
        runner.run(program)
