"""The interface of whatever drafts tokens."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from kvboost_triton.model.sampling import Sampler
from kvboost_triton.reuse.sequence import SequenceState


class DraftRequest(NamedTuple):
    """Asks for a draft of at most `num_tokens`, for a sequence whose tokens `sampler` chooses."""

    sampler: Sampler
    num_tokens: int


class Proposer:
    """Drafts the tokens that may come next. One that keeps no state needs only `propose`."""

    cost = 0.0  # of drafting one token, as a share of a step's time

    def propose(self, wanted: Mapping[SequenceState, DraftRequest]) -> dict[SequenceState, list[int]]:
        """Return a draft for those of the sequences that it has one for."""
        raise NotImplementedError

    def forget(self, sequence: SequenceState) -> None:
        """Free what it holds for a sequence that has left the batch."""

    def capture_graphs(self) -> None:
        """Capture its CUDA graphs ahead of their use."""

    def reset(self) -> None:
        """Forget all that it has cached."""

    def close(self) -> None:
        """Free all its memory."""
