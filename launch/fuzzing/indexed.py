"""Draws indexed writes. Their values are small whole numbers, so that sums are exact."""

import math
import random

import torch


def draw(rng: random.Random, name: str, t: torch.Tensor) -> str:
    """A statement that writes to the variable `name`, whose plain value is `t`."""
    if t.numel() == 0 or t.ndim == 0:
        return f"{name}[None][[0]] = {rng.randint(2, 9)}"
    writer = _Writer(rng, name, t)
    kinds = [writer.assign, writer.put, writer.mask, writer.rows, writer.scatter, writer.flat]
    return rng.choice(kinds)()


class _Writer:
    """An index repeats only where the order of its entries does not matter."""

    def __init__(self, rng: random.Random, name: str, t: torch.Tensor) -> None:
        self.rng, self.name, self.shape, self.dtype = rng, name, list(t.shape), t.dtype
        self.dim = rng.randrange(t.ndim)
        self.length = self.shape[self.dim]

    def assign(self) -> str:
        index = self._indices(self.length, repeats=False, negative=True)
        selection = f"{self.name}[{':, ' * self.dim}{self._tensor(index)}]"
        shape = self._resized(len(index))
        trailing = shape[self.rng.randrange(len(shape)) :]
        return f"{selection} = {self.rng.choice(['7', self._values(trailing)])}"

    def put(self) -> str:
        dims, count = self.rng.randint(1, len(self.shape)), self.rng.randint(1, 4)
        indices = [[self.rng.randrange(-n, n) for _ in range(count)] for n in self.shape[:dims]]
        listed, values = ", ".join(map(self._tensor, indices)), [count, *self.shape[dims:]]
        return f"{self.name}.index_put_([{listed}], {self._values(values)}, accumulate=True)"

    def mask(self) -> str:
        dims = self.rng.randint(1, len(self.shape))
        shape, step = self.shape[:dims], self.rng.randint(2, 4)
        count = len(range(0, math.prod(shape), step))
        mask = self._replica(f"torch.arange({math.prod(shape)}).view({shape}) % {step} == 0")
        options = [
            f"{self.name}[{mask}] = 5",
            f"{self.name}[{mask}] = {self._values([count, *self.shape[dims:]])}",
        ]
        if dims == len(self.shape):
            options.append(f"{self.name}.masked_scatter_({mask}, {self._values([count + 1])})")
        return self.rng.choice(options)

    def rows(self) -> str:
        method = self.rng.choice(["index_add_", "index_copy_", "index_fill_"])
        index = self._indices(self.length, method != "index_copy_", method == "index_fill_")
        values = "3" if method == "index_fill_" else self._values(self._resized(len(index)))
        return f"{self.name}.{method}({self.dim}, {self._tensor(index)}, {values})"

    def scatter(self) -> str:
        method = self.rng.choice(["scatter_", "scatter_add_"])
        shape = [self.rng.choice([n, n, self.rng.randint(1, n)]) for n in self.shape]
        # Consecutive numbers along `dim` differ, and each line starts somewhere else.
        lines = [*shape[: self.dim], *shape[self.dim + 1 :], shape[self.dim]]
        numbers = f"torch.arange({math.prod(shape)}).view({lines}).movedim(-1, {self.dim})"
        step = 1 if method == "scatter_" else self.rng.randint(0, 3)
        index = f"({numbers} * {step} + {self.rng.randrange(self.length)}) % {self.length}"
        return f"{self.name}.{method}({self.dim}, {self._replica(index)}, {self._values(shape)})"

    def flat(self) -> str:
        adds = self.rng.random() < 0.5
        index = self._indices(math.prod(self.shape), repeats=adds, negative=True)
        return f"{self.name}.put_({self._tensor(index)}, {self._values([len(index)])}, {adds})"

    def _indices(self, length: int, repeats: bool, negative: bool) -> list[int]:
        count = self.rng.randint(1, 4)
        if repeats:
            chosen = self.rng.choices(range(length), k=count)
        else:
            chosen = self.rng.sample(range(length), min(count, length))
        return [i - length if negative and self.rng.random() < 0.3 else i for i in chosen]

    def _resized(self, length: int) -> list[int]:
        return [*self.shape[: self.dim], length, *self.shape[self.dim + 1 :]]

    def _values(self, shape: list[int]) -> str:
        numbers = f"torch.arange({math.prod(shape)}).view({shape}) % 11 - {self.rng.randint(2, 9)}"
        return self._replica(f"({numbers}).to({self.dtype})")

    def _tensor(self, numbers: list[int]) -> str:
        return self._replica(f"torch.tensor({numbers})")

    def _replica(self, plain: str) -> str:
        return f"replicated({self.name}, {plain})"
