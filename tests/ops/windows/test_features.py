"""Window ops together with the rest of torch: errors, modes, formats, autograd and compile."""

from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import dtensor_strided as ds
from tests.harness import Collectives, on_ranks

from .common import assert_close, compare, domain_parallel, randn


def network(x, weight):
    x = F.max_pool2d(F.conv2d(x, weight, padding=1).tanh(), 3, 2, 1, ceil_mode=True)
    x = F.interpolate(F.conv_transpose2d(x, weight, stride=2), scale_factor=2, mode="bilinear")
    x = F.interpolate(F.avg_pool2d(x, 3, 2, 1, count_include_pad=False), scale_factor=1.5)
    return F.adaptive_avg_pool2d(F.fold(F.unfold(x, 2), x.shape[2:], 2), (5, 4))


def operands(world, dtype=torch.float64):
    return [randn(world, 1, 4, 13, 6, dtype=dtype), randn(world, 4, 4, 3, 3, dtype=dtype) / 6]


def placed(world, plains):
    return [world.place(t, [p]) for t, p in zip(plains, (Shard(2), Replicate()), strict=True)]


@on_ranks(3)
def test_what_a_plain_tensor_refuses_gets_the_same_error_before_anything_is_sent(world):
    calls = [
        lambda x, w: F.conv2d(x, w, dilation=9),
        lambda x, w: F.conv2d(x, w, groups=2),
        lambda x, w: F.conv2d(x, w, stride=0),
        lambda x, w: F.conv2d(x, w, padding=-1),
        lambda x, w: F.conv2d(x, w.float()),
        lambda x, w: F.conv2d(x, w, w[0, 0, 0]),
        lambda x, w: F.conv2d(x.bool(), w.bool()),
        lambda x, w: F.conv_transpose2d(x, w, output_padding=1),
        lambda x, w: F.conv_transpose2d(x, w, padding=9),
        lambda x, w: F.max_pool2d(x, 2, padding=2),
        lambda x, w: F.max_pool2d(x, 14),
        lambda x, w: F.max_pool2d(x.bool(), 2),
        lambda x, w: F.avg_pool2d(x, 2, divisor_override=0),
        lambda x, w: F.avg_pool3d(x, 5, padding=2),
        lambda x, w: F.adaptive_avg_pool2d(x.long(), 3),
        lambda x, w: F.interpolate(x, (0, 3)),
        lambda x, w: F.interpolate(x.long(), scale_factor=2),
        lambda x, w: F.unfold(x, 7),
        lambda x, w: F.unfold(x.long(), 2),
        lambda x, w: F.fold(x[..., 0], (4, 4), 2),
    ]
    plains = operands(world)
    dtensors = placed(world, plains)
    for call in calls:
        with pytest.raises(RuntimeError) as expected:
            call(*plains)
        with domain_parallel(), Collectives() as sent, pytest.raises(expected.type) as found:
            call(*dtensors)
        assert (str(found.value), sent.count) == (str(expected.value), 0)


@on_ranks(2)
def test_the_communication_setting_governs_halos(world):
    x, weight = placed(world, operands(world))
    y = F.conv2d(x.requires_grad_(), weight)
    calls = [
        lambda: F.conv2d(x, weight),
        lambda: y.backward(y.detach()),
        lambda: F.max_pool2d(x, 3, 1),
        lambda: F.interpolate(x, scale_factor=2, mode="bilinear"),
        lambda: F.adaptive_avg_pool2d(x, 3),
        lambda: F.unfold(x, 3),
    ]
    with domain_parallel(communication="raise"), Collectives() as sent:
        for call in calls:
            with pytest.raises(ds.StridedError, match="bytes between ranks"):
                call()
        assert F.conv2d(x, weight[:, :, :1]).placements == (Shard(2),)
    assert sent.count == 0


class Largest(TorchDispatchMode):
    """The most elements in the storage of a tensor that a local op returns."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor:
            self.elements = max(self.elements, result.untyped_storage().nbytes() // result.itemsize)
        return result


@on_ranks(4)
def test_no_rank_holds_more_than_its_piece_and_halo(world):
    x, weight = placed(world, [randn(world, 1, 4, 400, 6), randn(world, 4, 4, 3, 3)])
    functions = [
        lambda: F.conv2d(x, weight.requires_grad_(), padding=1),
        lambda: F.conv_transpose2d(x, weight, padding=1),
        lambda: F.max_pool2d(x, 3, 1, 1),
        lambda: F.adaptive_avg_pool2d(x, (2, 6)),
        lambda: F.interpolate(x, (397, 6), mode="bilinear"),
    ]
    x.requires_grad_()
    for function in functions:
        with domain_parallel(), Largest() as largest:
            y = function()
            y.backward(y.detach())
        assert 100 * 24 <= largest.elements <= 104 * 24


@on_ranks(2)
def test_inference_mode(world):
    def pools(x, weight):
        signal = F.conv1d(x[..., 0], weight[..., 0], padding="same")
        return F.adaptive_avg_pool1d(F.avg_pool1d(F.max_pool1d(signal, 2, 1), 2, 1), 5)

    plains = operands(world)
    for function in (network, pools):
        with domain_parallel(), torch.inference_mode():
            y = function(*placed(world, plains))
            assert y.placements == (Shard(2),)
            assert_close(y, function(*plains))


@on_ranks(2)
def test_inference_mode_keeps_the_placements_of_torch_at_the_default_level(world):
    plain, weight = randn(world, 2, 2, 9), randn(world, 2, 2, 3)
    functions = [F.conv1d, lambda x, w: F.conv1d(x, w, stride=3), lambda x, _: F.max_pool1d(x, 2)]
    for function, dim in product(functions, range(3)):
        with torch.inference_mode():
            operands = world.place(plain, [Shard(dim)]), world.place(weight, [Replicate()])
            y = function(*operands)
            ds.disable()
            assert function(*operands).placements == y.placements
            ds.enable()
            assert_close(y, function(plain, weight))


@on_ranks(2)
def test_autocast(world):
    def mixed(x, weight):
        with torch.autocast(world.device, torch.bfloat16):
            return network(x, weight)

    with domain_parallel():
        compare(world, mixed, operands(world, torch.float32), [[Shard(2)]], tolerance=0.05)


@on_ranks(2)
def test_channels_last_is_kept(world):
    plain, weight = operands(world, torch.float32)
    plain = plain.contiguous(memory_format=torch.channels_last)
    functions = [
        partial(F.conv2d, padding=1),
        partial(F.conv_transpose2d, stride=2),
        lambda x, _: F.max_pool2d(x, 3, 2, 1),
        lambda x, _: F.adaptive_avg_pool2d(x, 5),
        lambda x, _: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
    ]
    for function in functions:
        x, replica = placed(world, [plain.requires_grad_(), weight])
        with domain_parallel():
            y, expected = function(x, replica), function(plain, weight)
            (grad,) = torch.autograd.grad(y, x, y.detach())
        assert_close(y, expected, tolerance=1e-5)
        assert (y.stride(), grad.stride()) == (expected.stride(), plain.stride())
        assert all(t.to_local().is_contiguous(memory_format=torch.channels_last) for t in (y, grad))


@on_ranks(3)
def test_double_backward(world):
    def gradients(x, weight):
        y = network(x, weight)
        of_x, of_weight = torch.autograd.grad((y * y).sum(), (x, weight), create_graph=True)
        return of_x * (of_weight * of_weight).sum()

    with domain_parallel():
        compare(world, gradients, operands(world), [[Shard(2)]], tolerance=1e-7)


@on_ranks(2)
def test_activation_checkpointing(world):
    for reentrant in (False, True):
        with domain_parallel():
            saving = partial(checkpoint, network, use_reentrant=reentrant)
            compare(world, network, operands(world), [[Shard(2)]], placed=saving)


def compiles(world, function, plains, backend):
    with domain_parallel():
        compiled = torch.compile(function, backend=backend, fullgraph=True)
        y, (x, _) = compare(world, function, plains, [[Shard(2)]], placed=compiled)
    assert y.placements == x.grad.placements == (Shard(2),)


@pytest.mark.slow
@on_ranks(2)
def test_every_op_compiled(world):
    compiles(world, network, operands(world), "aot_eager")


def layer(x, weight):
    return F.interpolate(F.max_pool1d(F.conv1d(x, weight), 2, 1, 1), scale_factor=2)


@on_ranks(2)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled(world, backend):
    compiles(world, layer, [randn(world, 1, 2, 9), randn(world, 2, 2, 3)], backend)


@pytest.mark.slow
@on_ranks(4)
def test_a_rank_that_owns_nothing_still_sends_when_compiled(world):
    compiles(world, layer, [randn(world, 1, 2, 8), randn(world, 2, 2, 4)], "aot_eager")


@pytest.mark.slow
@on_ranks(2)
def test_the_length_of_a_sharded_batch_stays_symbolic(world):
    def block(x, weight):
        return F.max_pool2d(F.conv2d(x, weight), 2)

    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    weight = randn(world, 5, 3, 2, 2)
    with torch._dynamo.config.patch(recompile_limit=2):
        for height in (9, 13, 17):
            compare(
                world, block, [randn(world, 4, 3, height, 7), weight], [[Shard(0)]], placed=compiled
            )
