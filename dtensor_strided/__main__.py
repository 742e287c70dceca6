"""``python -m dtensor_strided explain``: the plan for a view on any mesh, with no process group."""

import argparse
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

import torch
from torch.distributed.tensor import Partial, Placement, Replicate

from . import explain
from .explain.inquiry import described
from .runtime.specs import moved, shard, shard_dim

_EXAMPLE = "example: %(prog)s --shape 4,6 --mesh 2 --placements S0 --size 6,4 --stride 4,1"
# A call such as Shard(0) is one word, whatever it holds.
_WORD = re.compile(r"(?:[^\s,()\[\]]|\([^()]*\)|[()])+")
_SHARD = re.compile(r"s(?:hard)?(?:\((?:dim=)?(-?\d+)\)|(-?\d+))")
_STRIDED_SHARD = re.compile(r"_?s(?:trided)?s(?:hard)?\((?:dim=)?(-?\d+),(?:sf=)?([1-9]\d*)\)")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {' '.join(message.split())}\n")


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        placements = _checked(args.shape, args.mesh, args.placements)
        source = described(args.shape, args.mesh, placements, args.dtype)
        explanation = explain(source, args.size, args.stride, args.offset)
    except (RuntimeError, TypeError, ValueError) as refusal:
        parser.error(str(refusal).partition("\n")[0])
    with suppress(BrokenPipeError):
        print(explanation, flush=True)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="dtensor_strided")
    summary = "show how as_strided on a contiguous DTensor would be served"
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "explain", help=summary, description=summary, epilog=_EXAMPLE
    )
    add = command.add_argument
    add("--shape", type=_integers, required=True, help="of the DTensor, as in 8,6")
    add("--mesh", type=_integers, required=True, help="the mesh's shape, as in 2,4")
    add(
        "--placements",
        type=_placements,
        required=True,
        help="one for each mesh dim: S0 or Shard(0), R or Replicate(), P or Partial(), and "
        "StridedShard(dim,split_factor)",
    )
    add("--size", type=_integers, required=True, help="of the view; () for a scalar")
    add("--stride", type=_integers, required=True, help="of the view")
    add("--offset", type=int, default=0, help="the view's storage offset (default: 0)")
    add("--dtype", type=_dtype, default=torch.float32, help="(default: float32)")
    return parser


def _integers(text: str) -> tuple[int, ...]:
    try:
        values = tuple(map(int, re.findall(r"[^\s,]+", text.strip().strip("()[]"))))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected integers such as 8,6, got {text!r}") from None
    if any(value < 0 for value in values):
        raise argparse.ArgumentTypeError(f"must not be negative, got {text!r}")
    return values


def _placements(text: str) -> list[Placement]:
    return [_placement(word) for word in _WORD.findall(text)]


def _placement(word: str) -> Placement:
    plain = "".join(word.lower().split())
    if plain in ("r", "replicate", "replicate()"):
        return Replicate()
    if plain in ("p", "partial", "partial()", "partial(sum)"):
        return Partial()
    if match := _SHARD.fullmatch(plain):
        return shard(int(match[1] or match[2]))
    if match := _STRIDED_SHARD.fullmatch(plain):
        return shard(int(match[1]), int(match[2]))
    raise argparse.ArgumentTypeError(f"expected a placement such as S0, R or P, got {word!r}")


def _dtype(text: str) -> torch.dtype:
    dtype = vars(torch).get(text.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise argparse.ArgumentTypeError(f"expected a dtype such as bfloat16, got {text!r}")
    return dtype


def _checked(
    shape: Sequence[int], mesh: Sequence[int], placements: Sequence[Placement]
) -> tuple[Placement, ...]:
    """The placements, with their dims counted from the front."""
    if not mesh or 0 in mesh:
        raise ValueError(f"--mesh needs a dim, and a rank in each, got {mesh}")
    if len(placements) != len(mesh):
        raise ValueError(f"a mesh of {len(mesh)} dims takes as many placements: {placements}")
    checked = []
    for placement in placements:
        dim = shard_dim(placement)
        if dim is not None and not -len(shape) <= dim < len(shape):
            raise ValueError(f"{placement!r} names no dim of a tensor of shape {shape}")
        checked.append(placement if dim is None else moved(placement, dim % len(shape)))
    return tuple(checked)


if __name__ == "__main__":
    main()
