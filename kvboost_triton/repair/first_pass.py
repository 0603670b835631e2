"""`auto`'s first pass over a prompt with moved spans, which measures how much more they need."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from kvboost_triton.batch import Ints
from kvboost_triton.budget import Budget
from kvboost_triton.cache.span_index import Span
from kvboost_triton.kv.spec import ModelSpec
from kvboost_triton.model.step import DriftProbe, ScheduledSequence
from kvboost_triton.results import Origin
from kvboost_triton.reuse.sequence import FirstPass, SequenceState

SAMPLES, MOST_SAMPLES = 16, 48  # of the moved tokens, whose drift is measured
LEAST_KEPT = 2 * SAMPLES  # fewer are not worth a probe, and are computed
ASKING = 32  # the last tokens: they are always computed, and their attention chooses
PROBE_ROWS = 256  # the most rows in the pass's last step, which is the probe
MOST_ECHOES = 96  # tokens, where a question's attention can find the rest
BUDGET = Budget(fresh=0.06, stale=0.12, share=0.11, extra=192, most=0.6)


def probed_layers(spec: ModelSpec) -> list[int]:
    """Where attention looks facts up. Earlier layers attend by position, and later ones add only cost."""
    stored = spec.stored_layers
    full = [layer.number for layer in stored if not layer.reach] or [layer.number for layer in stored]
    return full[len(full) // 2 : -(-3 * len(full) // 4)]


def begin(sequence: SequenceState, heads: int, most_rows: int) -> None:
    """Start a pass over the new tokens, the spans' heads, the echoes, the prompt's end and the samples."""
    kept = sequence.origins == Origin.MOVED
    news = sequence.news
    for stop, span in zip([0, *(span.stop for span in sequence.spans)], sequence.spans, strict=False):
        if not _is_seamless(span, stop):
            kept[span.start : min(span.stop, span.start + heads)] = False
    kept[news.echoes[: MOST_ECHOES if news.asks_last else None]] = False
    kept[-ASKING:] = False
    if kept.sum() < LEAST_KEPT:
        return sequence.apply_repair(np.flatnonzero(sequence.origins == Origin.MOVED))
    samples = _samples(sequence, np.flatnonzero(kept))
    others = sequence.computed + np.flatnonzero(~kept[sequence.computed :])
    last = others[-max(ASKING, min(most_rows, PROBE_ROWS) - len(samples)) :]
    kept[samples] = False
    repaired = np.flatnonzero((sequence.origins == Origin.MOVED) & ~kept).astype(np.int32)
    sequence.begin_trial(repaired, FirstPass(samples, np.union1d(samples, last).astype(np.int32)))


def last_step(sequence: SequenceState, spec: ModelSpec) -> tuple[ScheduledSequence, DriftProbe]:
    """The probe, for when the rest of the first pass has been computed."""
    assert sequence.trial
    (samples, positions) = sequence.trial
    length = len(sequence.origins)
    spans = np.full(length, -1, dtype=np.int32)
    for number, span in enumerate(sequence.spans):
        spans[span.start : span.stop] = number
    sampled = np.where(np.isin(positions, samples), spans[positions], -1)
    asking = min(ASKING, length - sequence.spans[-1].stop)
    spans[np.setdiff1d(np.flatnonzero(sequence.origins != Origin.MOVED), samples)] = -1
    return sequence.rows(positions), DriftProbe(sampled, spans, asking, probed_layers(spec), BUDGET)


def end(sequence: SequenceState, stale: NDArray[np.intp]) -> None:
    """Set what is computed again, now that the probe has chosen the `stale` positions."""
    length = len(sequence.origins)
    spans = sequence.spans
    if not len(stale):
        sequence.end_trial(stale)
    elif sequence.news.asks_last:
        sequence.end_trial(np.union1d(stale, np.arange(max(spans[-1].stop, length - PROBE_ROWS), length)))
    else:  # the answer has to pass through the spans, and nothing says where
        sequence.end_trial(np.arange(spans[0].start, length))


def _is_seamless(span: Span, previous_stop: int) -> bool:
    """Whether a span was computed straight after moved text, and follows moved text again."""
    chunk, origin = span.chunks[0]
    return span.is_after_moved and chunk.depth == 0 and previous_stop == span.start == origin


def _samples(sequence: SequenceState, kept: NDArray[np.intp]) -> Ints:
    """Positions spread evenly over the kept ones, and one from each of the longest spans that those miss."""
    even = (2 * np.arange(SAMPLES) + 1) * len(kept) // (2 * SAMPLES)
    ranges = kept.searchsorted([(span.start, span.stop) for span in sequence.spans])
    missed = ranges[(ranges[:, 0] < ranges[:, 1]) & (np.diff(even.searchsorted(ranges)).ravel() == 0)]
    longest = missed[np.argsort(missed[:, 0] - missed[:, 1], kind="stable")[: MOST_SAMPLES - SAMPLES]]
    return kept[np.union1d(even, longest.sum(1) // 2)].astype(np.int32)
