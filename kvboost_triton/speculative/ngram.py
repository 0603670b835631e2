"""Prompt lookup (n-gram) drafting, which needs no model."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from kvboost_triton.reuse.sequence import SequenceState
from kvboost_triton.speculative.proposer import DraftRequest, Proposer

MIN_NGRAM = 2
MAX_NGRAM = 8


class NgramProposer(Proposer):
    """Finds the latest earlier occurrence of a sequence's last tokens, and drafts what followed it."""

    def __init__(self, min_ngram: int = MIN_NGRAM) -> None:
        self._min_ngram = min_ngram

    def propose(self, wanted: Mapping[SequenceState, DraftRequest]) -> dict[SequenceState, list[int]]:
        return {
            sequence: self.continuation(np.array(sequence.tokens), request.num_tokens)
            for sequence, request in wanted.items()
        }

    def continuation(self, tokens: np.ndarray, max_tokens: int) -> list[int]:
        """Return a draft of what follows `tokens`. It is empty if their end has not occurred before."""
        match_ends = np.flatnonzero(tokens[:-1] == tokens[-1])
        ngram = 1
        while ngram < min(MAX_NGRAM, len(tokens)):
            longer = match_ends[(match_ends >= ngram) & (tokens[match_ends - ngram] == tokens[-1 - ngram])]
            if not len(longer):
                break
            match_ends = longer
            ngram += 1
        if ngram < self._min_ngram:
            return []
        length = max_tokens if ngram == MAX_NGRAM else min(max_tokens, ngram)  # a short match earns a short draft
        following = tokens[match_ends[-1] + 1 :][:max_tokens]
        return np.resize(following, length).tolist()  # if it runs into the text's end, it is a loop, and repeats
