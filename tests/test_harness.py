"""The harness itself: a test suite is only as good as its way of failing."""

import os
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import dtensor_strided as ds
from tests.harness import Collectives, assert_same, on_ranks, torchrun
from tests.harness.scripts import ROOT, run_in_checkout

MISHAPS = ROOT / "tests/harness/mishaps.py"


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@pytest.mark.smoke
@on_ranks(2, 3, 4)
@pytest.mark.parametrize(("step", "first"), [(lambda n: n + 1, 1), (lambda n: n + 5, 5)])
def test_body_runs_on_every_rank_with_its_parameters(world, step, first):
    assert ds.is_enabled()
    assert gathered(step(world.rank)) == list(range(first, first + world.size))
    assert len(set(gathered(os.getpid()))) == world.size


@pytest.mark.smoke
@on_ranks(2)
@pytest.mark.parametrize("repeat", range(2))
def test_tmp_path_is_shared_and_fresh(world, repeat):
    assert gathered(list(world.tmp_path.iterdir())) == [[], []]
    (world.tmp_path / str(world.rank)).touch()
    dist.barrier()
    assert sorted(path.name for path in world.tmp_path.iterdir()) == ["0", "1"]


@on_ranks(2, 3)
@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize(
    "placement",
    [Replicate(), Shard(0), Shard(1), Partial(), Partial("avg"), Partial("max"), Partial("min")],
    ids=str,
)
def test_place_sends_nothing_and_keeps_the_value(world, placement, ragged):
    mesh = world.mesh()
    for plain in (world.numbered(2, 5), world.numbered(5, 4).t().requires_grad_()):
        with Collectives() as sent:
            placed = world.place(plain, [placement], mesh, ragged=ragged)
        assert sent.count == 0
        assert (placed.is_leaf, placed.requires_grad) == (True, plain.requires_grad)
        assert placed.stride() == plain.stride()
        assert placed.to_local().storage_offset() == (world.rank + 1 if ragged else 0)
        assert_same(placed, plain, geometry=False)


@on_ranks(4)
def test_place_on_other_meshes(world):
    plain = world.numbered(8, 3)
    assert world.meshes() == [world.mesh(), world.mesh(2, 2)]
    assert world.mesh() is world.mesh(4)
    strided = [_StridedShard(0, split_factor=2), Shard(0)]
    for placements in (strided, [Shard(0), Shard(0)], [Partial(), Shard(1)], [Partial()] * 2):
        assert_same(world.place(plain, placements, world.mesh(2, 2)), plain)
    local = world.place(plain, strided, world.mesh(2, 2)).to_local()
    assert gathered(local[0, 0].item()) == [0, 12, 6, 18]
    on_two = world.place(plain, [Shard(0)], world.mesh(2))
    assert gathered(on_two.to_local().numel()) == [12, 12, 0, 0]
    assert_same(on_two, plain)


@on_ranks(3)
def test_partial_shares_tell_ranks_and_elements_apart(world):
    shares = gathered(world.place(world.numbered(4), [Partial()]).to_local().tolist())
    assert len({tuple(share) for share in shares}) == 3
    assert all(len(set(share)) == 4 for share in shares)


@on_ranks(2)
@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda t: t + 1e-12, "values differ"),
        (lambda t: t.float(), "dtype"),
        (lambda t: t.flatten(), "size"),
        (lambda t: t.t().contiguous().t(), "strides"),
        (lambda t: torch.cat([t, t])[4:], "offset"),
    ],
)
def test_assert_same_notices(world, spoil, complaint):
    plain = world.numbered(4, 3)
    with pytest.raises(AssertionError, match=complaint):
        assert_same(world.place(plain, [Shard(0)]), spoil(plain))


@on_ranks(3)
def test_collectives_counts_calls_and_bytes_between_ranks(world):
    placed = world.place(world.numbered(6), [Shard(0)])
    with Collectives() as sent:
        (placed + 1).full_tensor()
    assert sent.count == 1

    # Every rank sends r + 1 rows of 16 bytes to rank r.
    rows, incoming = world.numbered(6, 2), [world.rank + 1] * 3
    with Collectives() as sent:
        result = funcol.all_to_all_single(rows, incoming, [1, 2, 3], world.mesh()).wait()
        dist.all_to_all_single(result, rows, incoming, [1, 2, 3])
    assert sent.count == 2
    assert sent.bytes_sent == 2 * 16 * (5 - world.rank)
    assert sent.bytes_received == 2 * 16 * 2 * (world.rank + 1)


@on_ranks(2)
def test_collectives_lets_compilation_happen(world):
    placed = world.place(world.numbered(6), [Shard(0)])
    gather = torch.compile(
        lambda x: (x.full_tensor(), torch.compiler.is_compiling()), backend="aot_eager"
    )
    with Collectives() as sent:
        _, compiled = gather(placed)
    assert (compiled, sent.count) == (True, 1)


@pytest.mark.slow
def test_a_mishap_on_a_rank_costs_one_test(tmp_path):
    report = tmp_path / "report.xml"
    done = run_in_checkout([sys.executable, "-m", "pytest", MISHAPS, f"--junitxml={report}"])
    assert done.returncode == pytest.ExitCode.TESTS_FAILED, done.stdout + done.stderr
    cases = {
        case.get("name").removeprefix("test_").removesuffix("[2ranks]"): case
        for case in ElementTree.parse(report).iter("testcase")
    }
    expected = {
        "fails_while_its_peer_waits": (
            "failure",
            ["rank 1 failed", "assert [1, 2] == [1, 3]", "At index 1 diff", "rank 0 stopped"],
        ),
        "passes": (None, []),
        "reuses_the_ranks": (None, []),
        "crashes": ("failure", ["rank 1 failed", "exit code -11", "in test_crashes"]),
        "hangs": ("failure", ["Timed out after 2 s", "in wait_for_ever"]),
        "does_not_raise": ("failure", ["DID NOT RAISE"]),
        "skips": ("skipped", ["not today"]),
        "fails_as_expected": ("skipped", []),
        "passes_unexpectedly": ("failure", ["XPASS(strict)"]),
        "passes_after_all_that": (None, []),
    }
    assert list(cases) == list(expected)
    for name, (outcome, phrases) in expected.items():
        assert [child.tag for child in cases[name]] == ([outcome] if outcome else []), done.stdout
        for phrase in phrases:
            assert phrase in cases[name][0].text
    assert "said before failing" in done.stdout
    # Its timeout is ten minutes, and the first test also pays for importing torch.
    assert float(cases["fails_while_its_peer_waits"].get("time")) < 120
    assert float(cases["crashes"].get("time")) < 30


@pytest.mark.slow
@pytest.mark.parametrize(
    ("test", "phrases"),
    [
        ("test_fails_while_its_peer_waits", ["rank 1 failed", "assert [1, 2] == [1, 3]"]),
        ("test_hangs", ["Timeout", "in wait_for_ever"]),
    ],
)
def test_a_mishap_ends_a_run_under_torchrun(test, phrases):
    done = torchrun(Path(pytest.__file__).with_name("__main__.py"), 2, f"{MISHAPS}::{test}")
    assert done.returncode != 0
    for phrase in phrases:
        assert phrase in done.stderr


@pytest.mark.smoke
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@on_ranks(2)
def test_ranks_and_their_launcher_listen_only_on_loopback(world):
    if os.environ.get("GLOO_SOCKET_IFNAME") != "lo":
        pytest.skip("launched across nodes")
    dist.barrier()
    addresses = listening_addresses(os.getpid()) | listening_addresses(os.getppid())
    assert addresses
    assert addresses <= {"0100007F", "00000000000000000000000001000000"}


def listening_addresses(pid):
    files = {os.path.realpath(fd).rpartition("/")[2] for fd in Path(f"/proc/{pid}/fd").iterdir()}
    tables = Path("/proc/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    listening = [row for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in files]
    return {row[1].partition(":")[0] for row in listening}


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() >= 2, reason="there are enough GPUs")
def test_cuda_cases_are_skipped_without_gpus():
    case = f"{MISHAPS}::test_passes"
    done = run_in_checkout([sys.executable, "-m", "pytest", "--device=cuda", case])
    assert done.returncode == 0, done.stdout
    assert "1 skipped" in done.stdout
    assert "--device cuda needs 2 GPU(s)" in done.stdout
