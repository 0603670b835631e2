"""How the engine gives way when the device runs out of memory."""

from __future__ import annotations

RECOVERY_STEPS = 256  # after so many sound steps, the limit on a step's rows doubles again
UNLIMITED = 1 << 30


class OomBackoff:
    """Halves the step at each failure. From the second in a row, it shrinks the pool too, down to a quarter."""

    def __init__(self, pages: int) -> None:
        self.rows = UNLIMITED  # the most in a step
        self._fewest_pages = max(1, pages // 4)
        self._failures = 0
        self._sound_steps = 0

    def succeeded(self) -> None:
        self._failures = 0
        self._sound_steps = self._sound_steps + 1
        if self._sound_steps % RECOVERY_STEPS == 0:
            self.rows = min(2 * self.rows, UNLIMITED)

    def failed(self, rows: int, pages: int) -> int | None:
        """The pages that the pool should have for the next try; None if nothing is left to try."""
        self._failures = self._failures + 1
        self._sound_steps = 0
        fewer = pages if self._failures == 1 else min(pages, max(self._fewest_pages, pages * 3 // 4))
        rows = min(rows, self.rows)
        if rows <= 1 and fewer == pages and self._failures > 1:
            self.rows = UNLIMITED
            self._failures = 0
            return None
        self.rows = max(1, rows // 2)
        return fewer
