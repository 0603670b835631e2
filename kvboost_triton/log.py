"""Warns once of a fault, from a thread that has to carry on."""

from __future__ import annotations

import logging
import warnings


class WarnOnce:
    """Warns once of each kind of fault."""

    def __init__(self) -> None:
        self._made: set[str] = set()

    def __call__(self, kind: str, message: str) -> None:
        if kind not in self._made:
            self._made.add(kind)
            try:
                warnings.warn(message, stacklevel=2)
            except Warning:  # a filter has made it an error, which must not stop the scheduler's thread
                logging.getLogger("kvboost_triton").warning(message)
