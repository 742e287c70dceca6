"""Compares a DTensor with the plain tensor that it stands for."""

import torch
from torch.distributed.tensor import DTensor


def assert_same(dtensor, plain, geometry=True):
    """Exact values, dtype and size; with `geometry`, strides and offset too. A collective."""
    __tracebackhide__ = True
    assert isinstance(dtensor, DTensor), f"expected a DTensor, got {type(dtensor).__name__}"
    assert dtensor.shape == plain.shape, f"size {dtensor.shape}, expected {plain.shape}"
    if geometry:
        got, want = _geometry(dtensor), _geometry(plain)
        assert got == want, f"(strides, offset) {got}, expected {want}"
    if dtensor.device_mesh.get_coordinate() is None:
        return  # A rank outside the mesh holds no values.
    torch.testing.assert_close(
        dtensor.full_tensor().detach(),
        plain.detach(),
        rtol=0,
        atol=0,
        equal_nan=True,
        msg=lambda detail: f"values differ on {dtensor.placements}: {detail}",
    )


def _geometry(tensor):
    """The offset and the strides, with None for a stride that addresses nothing."""
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    return tuple(s if n > 1 and tensor.numel() else None for n, s in dims), tensor.storage_offset()
