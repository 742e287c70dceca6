"""`python -m dtensor_strided explain`."""

import sys

import pytest
import torch.distributed as dist

from dtensor_strided.__main__ import main
from tests.harness.scripts import ROOT, run_in_checkout

GOOD = {"shape": "8,6", "mesh": "2", "placements": "S0", "size": "4,6", "stride": "6,1"}


def arguments(**changes):
    options = (GOOD | changes).items()
    return ["explain", *(f"--{name}={value}" for name, value in options if value is not None)]


@pytest.fixture
def output(capsys):
    def run(**changes):
        main(arguments(**changes))
        assert not dist.is_initialized()
        return capsys.readouterr().out

    return run


def test_the_module_prints_what_the_manual_shows():
    page = (ROOT / "docs" / "explain.md").read_text()
    command, _, shown = page.partition("```console\n$ ")[2].partition("```")[0].partition("\n")
    done = run_in_checkout([sys.executable, *command.split()[1:]])
    assert (done.returncode, done.stdout) == (0, shown), done.stderr


def test_ranks_that_receive_the_same_share_a_row(output):
    text = output(
        shape="1048576,4096", mesh=16384, size="1048575,4096", stride="4096,1", offset=4096
    )
    rows = [line.split() for line in text.splitlines()[-2:]]
    gather = f"{(1048576 - 64) * 4096 * 4:,}"
    assert rows == [["0-16382", "16,384", gather], ["16383", "0", gather]]


def test_many_different_amounts_end_in_a_range(output):
    text = output(shape=6400, mesh=64, size=6336, stride=1, dtype="uint8")
    table = text.partition("in a full gather\n")[2].splitlines()
    assert [row.split()[:2] for row in table[:7]] == [[f"{n}", f"{n}"] for n in range(63, 56, -1)]
    assert [row.split() for row in table[7:]] == [["0-56", "0", "to", "56", "6,300"]]


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        ("S1,R", "[Shard(dim=1), Replicate()]"),
        ("s(-1) p", "[Shard(dim=1), Partial(sum)]"),
        ("[Shard(dim=0), Replicate()]", "[Shard(dim=0), Replicate()]"),
        ("StridedShard(0, 2),Shard(0)", "[_StridedShard(dim=0, sf=2), Shard(dim=0)]"),
    ],
)
def test_placements_are_read_short_or_as_printed(output, typed, shown):
    assert f"offset 0, {shown}\nresult" in output(mesh="(2, 2)", placements=typed)


def test_a_scalar_and_a_dtype(output):
    text = output(size="()", stride="()", offset=47, dtype="torch.bfloat16")
    assert "moves    2 bytes in all" in text
    assert text.endswith("  all<1\n")


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "required: command"),
        (["run"], "invalid choice"),
        (arguments(size=None), "required: --size"),
        (arguments(shape="8,six"), "expected integers"),
        (arguments(shape=f"{2**40},{2**40}"), "overflow"),
        (arguments(stride="6,-1"), "must not be negative"),
        (arguments(offset=-1), "invalid storage offset"),
        (arguments(offset=25), "out of bounds"),
        (arguments(stride="1"), "mismatch in length"),
        (arguments(mesh="0"), "a rank in each"),
        (arguments(mesh="2,2"), "takes as many placements"),
        (arguments(placements="S2"), "names no dim"),
        (arguments(placements="rows"), "expected a placement"),
        (arguments(dtype="nn"), "expected a dtype"),
    ],
)
def test_bad_arguments_get_one_line_and_status_2(argv, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(argv)
    out, err = capsys.readouterr()
    assert (stop.value.code, out, err.count("\n")) == (2, "", 1)
    assert message in err
