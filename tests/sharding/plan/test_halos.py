"""Each frame, run through torch's kernel on a plain tensor, gives the owned part of the whole."""

from fractions import Fraction
from itertools import combinations, product
from math import floor

import torch
import torch.nn.functional as F

from dtensor_strided.sharding.plan.halos import (
    Window,
    adaptive_reach,
    sampling_reach,
    window_count,
)


def ranges(n):
    return [range(a, b) for a, b in combinations(range(n + 1), 2)]


def block_of(signal, block, needed):
    """Elements that are not needed are NaN, so that using one shows. Those past the ends are 0."""
    values = [
        (signal[i] if 0 <= i < len(signal) else 0.0) if i in needed else float("nan") for i in block
    ]
    return torch.tensor([[values]], dtype=torch.float64)


def windows(ceil_mode=False):
    for length, extent, stride in product((1, 4, 7), (1, 2, 3, 5), (1, 2, 4)):
        for padding in range(extent + 1):
            count = window_count(length, extent, stride, padding, ceil_mode)
            if length + 2 * padding >= extent:
                yield Window(length, count, extent, stride, padding)


def test_a_padded_frame_gives_the_owned_windows():
    for window in windows():
        signal, kernel = (
            torch.randn(window.length).double(),
            torch.randn(1, 1, window.extent).double(),
        )
        whole = F.conv1d(signal[None, None], kernel, None, window.stride, window.padding)
        for own in ranges(window.count):
            block = window.padded_frame(own).block
            piece = F.conv1d(block_of(signal.tolist(), block, block), kernel, None, window.stride)
            assert torch.allclose(piece, whole[..., own.start : own.stop]), (window, own)


def test_a_transposed_frame_gives_the_owned_elements():
    for window in windows():
        grad, kernel = torch.randn(window.count).double(), torch.randn(1, 1, window.extent).double()
        gradient = lambda n, g, p, k=kernel, s=window.stride: torch.nn.grad.conv1d_input(
            (1, 1, n), k, g, s, p
        )
        whole = gradient(window.length, grad[None, None], window.padding)
        for own in ranges(window.length):
            frame = window.transposed_frame(own)
            block = block_of(grad.tolist(), frame.block, window.over.of(own)).nan_to_num(1e9)
            piece = gradient(len(own), block, frame.padding)
            assert torch.allclose(piece, whole[..., own.start : own.stop]), (window, own)


def test_a_clipped_frame_keeps_the_divisors_at_the_ends():
    for ceil_mode, with_padding in product((False, True), repeat=2):
        for window in (w for w in windows(ceil_mode) if w.padding <= w.extent // 2):
            signal, shape = torch.randn(window.length).double(), (window.extent, window.stride)
            whole = F.avg_pool1d(
                signal[None, None], *shape, window.padding, ceil_mode, with_padding
            )
            assert whole.shape[-1] == window.count
            for own in ranges(window.count):
                block, padding, (before, after) = window.clipped_frame(own, ceil_mode)
                given = block_of(signal.tolist(), block, window.under.of(own))
                piece = F.avg_pool1d(given, *shape, padding, ceil_mode, with_padding)[0, 0]
                assert torch.equal(
                    piece[before : len(piece) - after], whole[0, 0, own.start : own.stop]
                )
                assert len(block) >= min(window.extent, window.length)


def test_an_adaptive_reach_is_just_the_windows_over_the_elements():
    for length, count in product(range(1, 9), repeat=2):
        covers = F.adaptive_avg_pool1d(torch.eye(length), count) > 0
        for own in ranges(length):
            touched = covers[own.start : own.stop].any(0).nonzero().flatten().tolist()
            assert list(adaptive_reach(length, count).of(own)) == touched


def test_a_sampling_reach_is_just_the_taps():
    for step, start, taps in product(
        map(Fraction, (0.5, 1 / 3, 2.5)), map(Fraction, (0, -0.25)), (1, 2)
    ):
        reach = sampling_reach(9, step, start, taps, Fraction(0))
        for own in ranges(9):
            first, last = (floor(start + i * step) for i in (own[0], own[-1]))
            assert reach.of(own) == range(first, last + taps)
