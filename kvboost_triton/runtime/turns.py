"""A step holds one adapter, so the adapters of the running requests take turns."""

from __future__ import annotations

from collections.abc import Collection

from kvboost_triton.layers.lora import Adapter
from kvboost_triton.model.runner import Runner
from kvboost_triton.runtime.request import Request


class Turns:
    def __init__(self, model: Runner) -> None:
        self._model = model
        self.adapter: Adapter | None = None
        self._order: list[Adapter | None] = [None]  # all that have had a turn, the latest last

    def next(self, requests: Collection[Request]) -> None:
        """Give the model the adapter that has waited longest."""
        wanted = {request.adapter: None for request in requests}
        if wanted:
            turn = min(wanted, key=lambda own: self._order.index(own) if own in self._order else -1)
            self._order = [*(own for own in self._order if own is not turn), turn]
            self.adapter = turn

    def sweep(self, *requests: Collection[Request]) -> None:
        """Let go of the retired adapters that no request needs any more."""
        if retired := {own for own in self._order if own and own.retired}:
            retired -= {request.adapter for group in requests for request in group}
        if retired:
            self._order = [own for own in self._order if own not in retired]
            self.adapter = None
            self._model.drop_adapters()
