"""The cache of experts in plain PyTorch."""

from __future__ import annotations

from torch import Tensor

from kvboost_triton.moe import LONG_AGO, Slots


def fetch_experts(chosen: Tensor, live: Tensor, host: Tensor, slots: Slots, layer: int) -> None:
    """Give each expert that a live row has chosen a slot, in place of the least recently used. See `Slots.places`."""
    slots.check(chosen, live, host, layer)
    records, owners, used, places, _, counters = slots
    count = len(host)
    now = counters[0].add_(1).int()
    needed = [expert for expert in chosen[live >= 0].unique().tolist() if 0 <= expert < count]
    missing = [expert for expert in needed if owners[places[layer, expert]] != layer * count + expert]
    used[places[layer, [expert for expert in needed if expert not in missing]]] = now
    oldest = ((now - used).long() & 0xFFFFFFFF).argsort(descending=True, stable=True)[: len(missing)]
    for index, (expert, slot) in enumerate(zip(missing, oldest.tolist(), strict=True)):
        records[slot, : host.shape[1]].copy_(host[expert], non_blocking=True)
        places[layer, expert] = slot
        owners[slot] = layer * count + expert
        slots.misses[index] = expert
        used[slot] = now - LONG_AGO if (live >= 0).sum() * chosen.shape[1] > count else now
    counters[1] = len(missing)
    counters[2] += len(missing)
