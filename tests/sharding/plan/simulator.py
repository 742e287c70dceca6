"""Runs the programs of all ranks in one process, on lists."""

import itertools
from collections import defaultdict, deque
from types import SimpleNamespace

from dtensor_strided.sharding.layout import Layout
from dtensor_strided.sharding.plan import program as steps

from .. import brute


def listed(parcel):
    holding = parcel.holding
    indices = [
        [
            c.start + tooth * c.period + i
            for c in combs
            for tooth in range(c.teeth)
            for i in range(c.length)
        ]
        for combs in holding.piece
    ]
    held = set(brute.addresses(holding.root, indices))
    pairs = [
        (place, holding.position(address))
        for block in parcel.blocks
        for place, address in zip(*map(brute.addresses, block), strict=True)
        if address in held
    ]
    positions = sorted({position for _, position in pairs})
    uses = [positions.index(position) for _, position in pairs]
    places = [place for place, _ in pairs]
    return SimpleNamespace(count=len(positions), positions=positions, places=places, uses=uses)


def run_all(programs, operands, hops, mesh):
    """`programs` and `operands` are by coordinate. The operands' lists are changed in place."""
    mail = defaultdict(deque)
    ranks = [_run(p, operands[me], me, hops, mesh, mail) for me, p in programs.items()]
    for _ in itertools.zip_longest(*ranks):
        pass
    assert not any(mail.values()), "a message was never received"


def _run(program, operands, me, hops, mesh, mail):
    slots = dict(enumerate(operands))
    read = lambda part: [slots[part.slot][at] for at in brute.addresses(part.layout)]

    def write(slot, places, values, add=False):
        for at, value in zip(places, values, strict=True):
            slots[slot][at] = slots[slot][at] + value if add else value

    rank_of = lambda hop, peer: _rank_of(peer, me, hops[hop], mesh)

    for step in program.steps:
        match step:
            case steps.Allocate(slot, numel, zeroed):
                slots[slot] = [0 if zeroed else None] * numel
            case steps.Release(released):
                slots |= dict.fromkeys(released)
            case steps.Fill(to, value):
                write(to.slot, brute.addresses(to.layout), [value] * to.layout.numel)
            case steps.Move(to, source, add, flipped, summed):
                write(
                    to.slot,
                    brute.addresses(to.layout),
                    _moved(read, to, source, flipped, summed),
                    add,
                )
            case steps.Gather(slot, source, indices):
                slots[slot] = [read(source)[at] for at in indices]
            case steps.Scatter(slot, indices, source, add):
                write(slot, indices, read(source), add)
            case steps.Swap() | steps.AllToAll():
                hop, sends, receives = (
                    step if isinstance(step, steps.Swap) else _as_swap(step, slots)
                )
                for peer, part in sends:
                    mail[hop, me, rank_of(hop, peer)].append(read(part))
            case steps.Wait():
                yield
                for peer, part in receives:
                    values = mail[hop, rank_of(hop, peer), me].popleft()
                    write(part.slot, brute.addresses(part.layout), values)


def _rank_of(peer, me, hop, mesh):
    found = list(me)
    for m in reversed(hop):
        peer, found[m] = divmod(peer, mesh[m])
    return tuple(found)


def _moved(read, to, source, flipped, summed):
    size, stride, offset = source.layout.flipped(flipped)
    if summed:
        kept = [range(1 if dim in summed else n) for dim, n in enumerate(size)]
        over = tuple(n if dim in summed else 1 for dim, n in enumerate(size))
        starts = brute.addresses(Layout(size, stride, offset), kept)
        return [sum(read(source._replace(layout=Layout(over, stride, at)))) for at in starts]
    stride = tuple(s * (n > 1) for n, s in zip(size, stride, strict=True))
    return read(source._replace(layout=Layout(to.layout.size, stride, offset)))


def _as_swap(step, slots):
    def messages(slot, counts):
        starts = itertools.accumulate(counts, initial=0)
        parts = (
            steps.Part(slot, Layout((n,), (1,), at)) for n, at in zip(counts, starts, strict=False)
        )
        return list(enumerate(parts))

    slots[step.slot] = [None] * sum(step.received)
    return step.hop, messages(step.source, step.sent), messages(step.slot, step.received)
