"""Chooses a fixed share of a sequence's moved tokens to be computed again, in their true context."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvboost_triton.budget import PASSAGE, PHRASE
from kvboost_triton.kv.spec import ModelSpec
from kvboost_triton.model.probes import AttentionProbe, DeviationProbe, Probe
from kvboost_triton.options import EngineOptions, RecomputeStrategy
from kvboost_triton.repair.first_pass import ASKING, probed_layers
from kvboost_triton.repair.new_text import QUESTION
from kvboost_triton.results import Origin
from kvboost_triton.reuse.sequence import SequenceState

LEAD = 32  # the most new tokens before the first span that go through a probe; more get a step of their own


def _moving_sum(values: NDArray[Any], width: int) -> NDArray[np.float64]:
    sums = np.pad(values, (width // 2 + 1, width // 2)).cumsum(dtype=np.float64)
    return sums[width:] - sums[:-width]


def _against_surroundings(attention: NDArray[Any], candidates: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Smooth attention, and divide it by what is usual nearby: it falls with distance, which would hide early facts."""
    usual = _moving_sum(attention, PASSAGE) / np.maximum(_moving_sum(candidates, PASSAGE), 1)
    return _moving_sum(attention / (usual + 1e-12), PHRASE)


class Repair:
    """Names the probe that a choice needs, and then makes the choice. It runs nothing and changes nothing."""

    def __init__(self, spec: ModelSpec, options: EngineOptions) -> None:
        self._options = options
        self._scores = options.recompute_strategy not in (RecomputeStrategy.SELECTIVE, RecomputeStrategy.NONE)
        self._layers = probed_layers(spec)

    def can_choose(self, sequence: SequenceState) -> bool:
        """Whether enough has been computed. A probe needs the text before the first span, with its attention sink."""
        return not self._scores or sequence.spans[0].start - sequence.computed <= LEAD

    def probe(self, sequence: SequenceState, most_rows: int) -> Probe | None:
        """The probe whose scores `choose` needs, if it needs any. A long one goes in passes of `most_rows`."""
        candidates = self._candidates(sequence)
        spans = sequence.spans
        length = len(sequence.origins)
        if not 0 < self._count(candidates) < candidates.sum():
            return None
        if not self._has_question(sequence):
            positions = np.arange(sequence.computed, spans[-1].stop)
            passes = [sequence.rows(positions[at : at + most_rows]) for at in range(0, len(positions), most_rows)]
            return DeviationProbe(passes, candidates)
        asking = np.arange(max(spans[-1].stop, length - ASKING), length)
        rows = sequence.rows(np.concatenate([np.arange(sequence.computed, spans[0].start), asking]))
        candidates[: sequence.computed] = True  # now all that holds KV, but a span's head, which may be another sink
        return AttentionProbe(rows, candidates, len(asking), self._layers)

    def choose(self, sequence: SequenceState, scores: NDArray[Any] | None = None) -> NDArray[np.intp]:
        """The positions to compute again: the spans' edges, and the candidates with the best scores."""
        candidates = self._candidates(sequence)
        ranked = np.flatnonzero(candidates)
        if scores is not None:
            if self._has_question(sequence):
                scores = _against_surroundings(scores * candidates, candidates)
            ranked = ranked[np.argsort(-scores[ranked], kind="stable")]
        edges = np.flatnonzero((sequence.origins == Origin.MOVED) & ~candidates)
        return np.concatenate([edges, ranked[: self._count(candidates)]])

    def _candidates(self, sequence: SequenceState) -> NDArray[np.bool_]:
        """Marks the moved tokens, but those at a span's edges, which are always repaired."""
        options = self._options
        moved = sequence.origins == Origin.MOVED
        seam = options.recompute_overlap if options.recompute_strategy == RecomputeStrategy.SELECTIVE else 0
        for span in sequence.spans:
            moved[span.start : min(span.stop, span.start + max(options.overlap_k, seam))] = False
            moved[max(span.start, span.stop - seam) : span.stop] = False
        return moved

    def _count(self, candidates: NDArray[np.bool_]) -> int:
        return round(self._options.repair_ratio * int(candidates.sum())) if self._scores else 0

    def _has_question(self, sequence: SequenceState) -> bool:
        """Whether attention can choose. With no question after the spans, the last tokens see only neighbours."""
        after_spans = len(sequence.origins) - sequence.spans[-1].stop
        return self._options.recompute_strategy != RecomputeStrategy.CACHEBLEND and after_spans >= QUESTION
