"""What goes into a step, and what comes out."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvboost_triton.batch import Ints
from kvboost_triton.budget import Budget
from kvboost_triton.kv.overflow import Overflow
from kvboost_triton.model.sampling import SampledToken, SampleRequest
from kvboost_triton.recurrence import StateBatch, StateUse
from kvboost_triton.results import TokenLogprob

COLUMNS = 5  # of `Inputs` with a number for each row


class ScheduledSequence(NamedTuple):
    """One sequence's part in a step."""

    tokens: Ints
    positions: Ints  # ascending
    pages: Sequence[int]
    wants_logits: int = 0  # those of its last so many rows
    long_rope: bool = False
    overflow: Overflow | None = None  # set where the rows lie past the pages; such parts come last
    adapter: str | None = None  # its digest
    token_on_device: bool = False  # its one token is the number of a draw of the step before; such parts come first
    state: StateUse = StateUse()  # of a recurrent model
    scored: Sequence[int] = ()  # for each of its first rows, the token whose log-probability is wanted
    depth: int = 0  # and of how many likeliest ones


class DriftProbe(NamedTuple):
    """Makes one sequence's step also measure how stale its moved tokens are, and choose which of them to repair."""

    sampled: Ints  # by row: the number of its span where its values are compared with the stored ones, and else -1
    spans: Ints  # by position: the number of its span where it may be chosen, and else -1
    asking: int  # the attention of so many last rows says which tokens matter
    layers: Sequence[int]
    budget: Budget


class Step(NamedTuple):
    """One step, as host data."""

    parts: Sequence[ScheduledSequence]
    draws: Sequence[SampleRequest]  # one for each row that wants logits
    probe: DriftProbe | None = None


class StepResult(NamedTuple):
    """What a step has found, on the host."""

    norms: NDArray[np.float32]  # as in `StepOutput`
    choices: list[SampledToken]  # one for each draw
    replayed: bool  # whether it ran as a graph
    stale: NDArray[np.intp] | None = None  # the positions that its probe has chosen
    scores: Sequence[TokenLogprob] = ()  # of the rows that are scored


class Inputs(NamedTuple):
    """A step's rows, on the device."""

    tokens: Tensor
    positions: Tensor
    long_rows: Tensor
    slots: Tensor  # negative where a row is not written to the pool
    adapters: Tensor | None  # each row's slot; None where no row has one
    keep: Tensor  # the rows whose logits are wanted
    embedded: Tensor | None = None  # the tokens' embeddings, where the table is on the host
    states: StateBatch | None = None

    @classmethod
    def of(cls, flat: Tensor, rows: int, embedded: Tensor | None = None, adapted: bool = False) -> Inputs:
        tokens, positions, long_rows, slots, adapters, keep = flat.split(
            [rows] * COLUMNS + [len(flat) - COLUMNS * rows]
        )
        return cls(tokens, positions, long_rows, slots, adapters if adapted else None, keep, embedded)

    def feed(self, parts: Sequence[ScheduledSequence], drawn: Tensor | None) -> None:
        """Give the fed rows the tokens that the step before has drawn, which the host has yet to see."""
        if count := sum(part.token_on_device for part in parts):
            assert drawn is not None
            torch.clamp(drawn.index_select(0, self.tokens[:count]), min=0, out=self.tokens[:count])


class StepOutput(NamedTuple):
    """What a forward pass leaves on the device."""

    logits: Tensor  # [rows that wanted them, vocabulary]
    norms: Tensor  # [rows] fp32: the l2 norm of each row's keys in the middle layer; NaN where a row is not finite


def flatten(
    parts: Sequence[ScheduledSequence], page_size: int, adapters: Mapping[str | None, int], rows: int = 0, keep: int = 0
) -> Ints:
    """Lay rows out as `Inputs.of` takes them, padded to at least `rows` rows and `keep` logits."""
    counts = [len(part.tokens) for part in parts]
    wanted = list[int]()
    slots = list[int]()
    end = 0
    for part, count in zip(parts, counts, strict=True):
        end += count
        wanted += range(end - part.wants_logits, end)
        if part.overflow:
            slots += [-1] * count
        else:
            pages = part.pages
            slots += [pages[at // page_size] * page_size + at % page_size for at in part.positions.tolist()]
    for part, start in zip(parts, itertools.accumulate(counts, initial=0), strict=False):  # after all draws' rows
        wanted += range(start, start + len(part.scored))
    rows = max(rows, end)
    flat = np.zeros(COLUMNS * rows + max(keep, len(wanted)), dtype=np.int32)
    columns = flat[: COLUMNS * rows].reshape(COLUMNS, rows)
    columns[0, :end] = np.concatenate([part.tokens for part in parts])
    columns[1, :end] = np.concatenate([part.positions for part in parts])
    columns[2::2, :end] = np.repeat([(part.long_rope, adapters[part.adapter]) for part in parts], counts, axis=0).T
    columns[3, :end] = slots
    columns[3:, end:] = -1
    flat[COLUMNS * rows :][: len(wanted)] = wanted
    return flat


def is_adapted(parts: Sequence[ScheduledSequence]) -> bool:
    return any(part.adapter for part in parts)
