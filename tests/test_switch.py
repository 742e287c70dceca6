import itertools
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.experimental._context_parallel import _attention
from torch.distributed.tensor.parallel import loss_parallel

import dtensor_strided as ds
from dtensor_strided import _torch
from dtensor_strided.settings import Settings, state
from tests.cases import stock
from tests.harness import assert_same, on_ranks

ROOT = Path(__file__).parents[1]


def snapshot():
    kernels = ("aten::as_strided", "aten::as_strided_", "aten::as_strided_scatter")
    hooks = {name: _torch.owner(name) for name, path in _torch.PATHS.items() if ":" in path}
    return (
        {name: vars(holder).get(attribute) for name, (holder, attribute) in hooks.items()},
        [
            dict(vars(holder))
            for holder in (DTensor, DTensor._op_dispatcher, torch.autograd.Function)
        ],
        dict(DTensor._op_dispatcher._custom_op_handlers),
        _torch.dispatch_tail.__code__,
        list(_torch.optimizer_foreach_types),
        [torch._C._dispatch_dump(name) for name in kernels],
    )


def test_importing_changes_nothing():
    code = "import sys, dtensor_strided; sys.exit('torch.distributed.tensor' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=False).returncode == 0


def test_disable_leaves_torch_as_it_was():
    before = snapshot()
    ds.enable(), ds.enable(plain_tensors=True)
    assert ds.is_enabled() and snapshot() != before
    ds.disable(), ds.disable()
    assert not ds.is_enabled() and snapshot() == before


def test_a_with_block_restores_what_held_before():
    with ds.enable(communication="warn"):
        with pytest.raises(KeyError), ds.enable(keep_sharded=True):
            assert state.current == Settings("allow", keep_sharded=True)
            raise KeyError
        assert state.current == Settings("warn")
    assert not ds.is_enabled()


def test_an_unknown_policy_is_refused():
    with pytest.raises(ValueError, match="communication"):
        ds.enable(communication="never")
    assert not ds.is_enabled()


def test_a_missing_hook_is_named_before_anything_changes(monkeypatch):
    handlers = dict(DTensor._op_dispatcher._custom_op_handlers)
    monkeypatch.delattr(torch, "_functionalize_unsafe_set")
    with pytest.raises(ds.StridedError, match="torch._functionalize_unsafe_set"):
        ds.enable()
    assert not ds.is_enabled() and DTensor._op_dispatcher._custom_op_handlers == handlers


def test_every_hook_is_used_and_documented():
    source = "".join(
        path.read_text()
        for path in (ROOT / "dtensor_strided").rglob("*.py")
        if path.parent.name != "_torch"
    )
    manual = (ROOT / "docs" / "architecture.md").read_text()
    for name, path in _torch.PATHS.items():
        assert re.search(rf'_torch\.{name}\b|"{name}"', source), f"{name} is unused"
        assert re.split("[.:]", path)[-1] in manual, f"{path} is undocumented"


@contextmanager
def context_parallel():
    _attention._enable_context_parallel_dispatcher()
    yield
    _attention._disable_context_parallel_dispatcher()


@on_ranks(2)
def test_handlers_survive_other_users_of_the_table_in_any_order(world):
    x = world.place(world.numbered(4, 4), [Shard(0)])
    ds.disable()
    before = dict(DTensor._op_dispatcher._custom_op_handlers)

    def works():
        try:
            return x.as_strided((4,), (4,)).shape == (4,)
        except RuntimeError:
            return False

    for other, order in itertools.product(
        (context_parallel, loss_parallel), ("abab", "abba", "baab", "baba")
    ):
        makers, entered = {"a": ds.enable, "b": other}, {}
        for name in order:
            if name in entered:
                entered.pop(name).__exit__(None, None, None)
            else:
                entered[name] = makers[name]()
                entered[name].__enter__()
            assert works() == ("a" in entered)
        assert DTensor._op_dispatcher._custom_op_handlers == before


@on_ranks(2)
def test_tensors_made_before_enable_are_roots(world):
    plain = world.numbered(6, 4)
    with stock():
        x = world.place(plain, [Shard(0)], ragged=True)
        assert x.storage_offset() == world.rank + 1
    assert x.storage_offset() == world.place(plain, [Shard(0)], ragged=True).storage_offset() == 0
    assert_same(x.fill_diagonal_(-1), plain.fill_diagonal_(-1))
