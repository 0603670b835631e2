"""Chooses which tokens of a request's moved spans are computed again, in their true context."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvboost_triton.model import probes
from kvboost_triton.model.runner import Runner
from kvboost_triton.options import EngineOptions, RecomputeStrategy
from kvboost_triton.results import Origin
from kvboost_triton.runtime.request import Placement, Request

ASKING = 32  # the most tokens whose attention chooses
QUESTION = 12  # fewer new tokens than this after the last span are not taken for a question
LEAD = 32  # the most new tokens before the first span that go through a probe; more get a step of their own
PHRASE, PASSAGE = 9, 129  # the widths over which attention is smoothed, and against which it is compared


def _moving_sum(values: NDArray[Any], width: int) -> NDArray[np.float64]:
    sums = np.pad(values, (width // 2 + 1, width // 2)).cumsum(dtype=np.float64)
    return sums[width:] - sums[:-width]


class Repair:
    def __init__(self, model: Runner, options: EngineOptions, counts: Counter[str]) -> None:
        self._model, self._options, self._counts = model, options, counts
        full = [layer.number for layer in model.spec.layers if not layer.window] or list(range(len(model.spec.layers)))
        # Where attention looks facts up. Earlier layers attend by position, and later ones add only cost.
        self._layers = full[len(full) // 2 : -(-3 * len(full) // 4)]

    def can_choose(self, place: Placement) -> bool:
        """A probe needs the text before the first span, which holds the attention sink."""
        probing = self._options.recompute_strategy in (RecomputeStrategy.QUERY, RecomputeStrategy.CACHEBLEND)
        return not probing or place.spans[0].start - place.computed <= LEAD

    def choose(self, request: Request, place: Placement, most_rows: int) -> None:
        """Mark the tokens to repair in `place.origins`. A long probe goes in steps of `most_rows`."""
        options, origins, strategy = self._options, place.origins, self._options.recompute_strategy
        seam = options.recompute_overlap if strategy == RecomputeStrategy.SELECTIVE else 0
        for span in place.spans:
            origins[span.start : min(span.stop, span.start + max(options.overlap_k, seam))] = Origin.REPAIRED
            origins[max(span.start, span.stop - seam) : span.stop] = Origin.REPAIRED
        if strategy in (RecomputeStrategy.SELECTIVE, RecomputeStrategy.NONE):
            return
        moved = np.flatnonzero(origins == Origin.MOVED)
        count = round(options.recompute_ratio * len(moved))
        if 0 < count < len(moved):
            # With no question after the spans, the last tokens attend to little but their neighbours.
            asked = strategy == RecomputeStrategy.QUERY and len(origins) - place.spans[-1].stop >= QUESTION
            scores = self._attention(request, place) if asked else self._deviation(request, place, most_rows)
            moved = moved[np.argsort(-scores[moved], kind="stable")]
        origins[moved[:count]] = Origin.REPAIRED

    def _attention(self, request: Request, place: Placement) -> NDArray[np.float64]:
        origins, length, first = place.origins, len(place.origins), place.spans[0].start
        asking = np.arange(max(place.spans[-1].stop, length - ASKING), length)
        rows = place.rows(request, np.concatenate([np.arange(place.computed, first), asking]))
        written = origins == Origin.MOVED  # not a span's head, which may be another text's attention sink
        written[: place.computed] = True
        mass = self._model.probe(
            probes.AttentionProbe(rows, written, len(asking), self._layers), request.adapter
        ).wait()
        self._counts["probed_tokens"] += len(rows.tokens)
        candidates = origins == Origin.MOVED
        attention = mass * candidates
        # Attention falls with distance. Against its surroundings, a fact in the first document stands out as well.
        usual = _moving_sum(attention, PASSAGE) / np.maximum(_moving_sum(candidates, PASSAGE), 1)
        return _moving_sum(attention / (usual + 1e-12), PHRASE)

    def _deviation(self, request: Request, place: Placement, step: int) -> NDArray[np.float32]:
        start, stop, parts = place.computed, place.spans[-1].stop, []
        for first in range(start, stop, step):
            positions = np.arange(first, min(first + step, stop))
            parts.append(place.rows(request, positions))
        self._counts["probed_tokens"] += stop - start
        return self._model.probe(probes.DeviationProbe(parts, place.origins == Origin.MOVED), request.adapter).wait()
