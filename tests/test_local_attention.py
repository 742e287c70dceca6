"""Windowed layers from Hugging Face match one device, with traffic that does not grow."""

import pytest

import dtensor_strided as ds
from tests.harness import on_ranks


def run_example(world, batch):
    from launch.examples import local_attention

    ds.disable()
    local_attention.main(world.device, batch)


@pytest.mark.slow
@on_ranks(2, timeout=300)
def test_a_batch_of_two(world):
    run_example(world, batch=2)


@pytest.mark.slow
@on_ranks(3, timeout=300)
def test_a_batch_of_one(world):
    run_example(world, batch=1)
