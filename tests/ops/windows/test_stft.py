"""`stft` of a sharded signal, and its gradient."""

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard

import dtensor_strided as ds
from tests.harness import Collectives, on_ranks

from .common import LEVELS, assert_close, compare, domain_parallel, randn


def spectrum(**options):
    def function(signal, window=None):
        return torch.view_as_real(
            torch.stft(signal, 16, window=window, return_complex=True, **options)
        )

    return function


@on_ranks(4)
@pytest.mark.filterwarnings("ignore:A window was not provided")
def test_any_options(world):
    cases = [  # the signal's size, the window's length, and options
        ((2, 61), 16, {}),
        ((61,), 9, {"win_length": 9, "normalized": True, "pad_mode": "replicate"}),
        ((1, 61), None, {"win_length": 9, "onesided": False}),
        ((2, 62), 9, {"win_length": 9, "center": False, "align_to_window": True}),
        ((2, 33), 16, {"center": False}),  # five frames, so the last rank has none
    ]
    for level in (LEVELS[0], LEVELS[-1]):
        for size, length, options in cases:
            plains = [randn(world, *size), *([randn(world, length)] if length else [])]
            with ds.enable(**level):
                compare(world, spectrum(**options), plains, [[Shard(len(size) - 1)]], label=options)


@on_ranks(4)
def test_traffic_does_not_grow_with_the_length(world):
    window, moved = world.place(randn(world, 16), [Replicate()]), []
    for length in (256, 2560):
        x = world.place(randn(world, 2, length).requires_grad_(), [Shard(1)])
        with domain_parallel(), Collectives() as sent:
            y = spectrum()(x, window)
            y.backward(y.detach())
        assert (y.placements, x.grad.placements) == ((Shard(2),), (Shard(1),))
        assert set(sent.names) <= {"batch_p2p_ops", "all_to_all_single"}
        moved.append(sent.bytes_received)
    assert moved[0] == moved[1]


@on_ranks(2)
def test_inference_mode(world):
    plains = [randn(world, 2, 61), randn(world, 9)]
    with domain_parallel(), torch.inference_mode():
        y = spectrum(win_length=9)(
            world.place(plains[0], [Shard(1)]), world.place(plains[1], [Replicate()])
        )
        assert y.placements == (Shard(2),)
        assert_close(y, spectrum(win_length=9)(*plains))


@pytest.mark.slow
@on_ranks(2)
def test_compiled(world):
    function = spectrum(win_length=9)
    with domain_parallel():
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
        compare(
            world, function, [randn(world, 2, 61), randn(world, 9)], [[Shard(1)]], placed=compiled
        )
