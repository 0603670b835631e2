"""Decides which cached spans a request takes from other positions, and copies them to its pages."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from kvboost_triton.batch import slots_of
from kvboost_triton.cache.chunk import Tokens
from kvboost_triton.cache.store import ChunkStore
from kvboost_triton.cache.windows import MIN_SPAN, Span
from kvboost_triton.model.paged import PagedModel
from kvboost_triton.options import EngineOptions
from kvboost_triton.results import Origin
from kvboost_triton.runtime.request import Placement, Request
from kvboost_triton.runtime.revisits import Revisits


class Mover:
    def __init__(
        self, model: PagedModel, options: EngineOptions, store: ChunkStore, ends_clause: Callable[[int], bool]
    ) -> None:
        self._model, self._options, self._store, self._ends_clause = model, options, store, ends_clause
        self.revisits = Revisits()

    def find(self, request: Request, root: bytes, cached: int) -> list[Span]:
        """The spans to move, after a prefix of `cached` tokens."""
        if not (request.takes_moved and self._model.moves_keys) or len(request.tokens) - cached <= MIN_SPAN:
            return []
        tokens = request.reusable
        start = max(self.revisits.exact_until(root, tokens, cached), self._options.sink_tokens)
        spans = [self._retreat(span, tokens) for span in self._store.windows.find(root, tokens, start)]
        return [span for span in spans if span.stop - span.start >= MIN_SPAN]

    def move(self, place: Placement) -> None:
        """Copy the placement's spans, always from the stored original, so that roundings do not add up."""
        size, read, positions, shifts = self._model.page_size, [], [], []
        for span in place.spans:
            place.origins[span.start : span.stop] = Origin.MOVED
            for chunk, origin, low, high in span.pieces():
                offsets = np.arange(low, high, dtype=np.int32)
                read.append(slots_of(chunk.pages, offsets + chunk.start % size, size))
                positions.append(offsets + origin)
                shifts.append(np.full_like(offsets, origin - chunk.start))
        write = slots_of(place.pages, np.concatenate(positions), size)
        self._model.move(np.concatenate(read), write, np.concatenate(shifts), place.long_rope)

    def _retreat(self, span: Span, tokens: Tokens) -> Span:
        """Draw each edge back to just after a clause's end, if there is one within `chunk_boundary_window`."""
        if not (reach := min(self._options.chunk_boundary_window, span.stop - span.start - 1)):
            return span
        start, stop = (
            next((at for at in edges if at and self._ends_clause(tokens[at - 1])), edges[0])
            for edges in (range(span.start, span.start + reach + 1), range(span.stop, span.stop - reach - 1, -1))
        )
        return span._replace(start=start, stop=stop)
