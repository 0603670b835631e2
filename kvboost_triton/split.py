"""How a pool's memory is divided where some layers see only a window.

Such layers' part of a page is kept apart, in a **frame**, and there are fewer frames than pages. A page that has fallen
behind every request's window can lose its frame, and keep the other layers' KV.
"""

from __future__ import annotations

from typing import NamedTuple

FRAME_SHARE = 0.6  # of the blocks keep a frame. The bytes of the other frames become more pages
MOST_PAGES = 8  # for each block
STEP_BYTES = 512 << 20  # of frames, that a request fills in one step
SLACK = 32  # a request holds so many tokens more than its window, since its next turn may branch off a little earlier


class Split(NamedTuple):
    pages: int
    frames: int
    reach: int  # the widest window
    step_rows: int  # the most that one request computes in a step
    page_bytes: int
    frame_bytes: int

    @classmethod
    def of(cls, blocks: int, reach: int, page_bytes: int, frame_bytes: int, page_size: int, chunk: int) -> Split | None:
        """Divide the bytes of `blocks` pages for all layers. None where that would not hold any longer a context."""
        # A request also holds the chunk in which its window begins, and may borrow one and a page to copy from.
        least = -(-(reach + SLACK + 2 * chunk) // page_size) + 2
        frames = max(int(FRAME_SHARE * blocks), least + 2 * chunk // page_size)
        pages = min(
            blocks + (blocks - frames) * frame_bytes // max(page_bytes, 1),
            MOST_PAGES * blocks,
            ((1 << 31) - 1) // page_size,
        )
        if pages <= blocks:
            return None
        if not page_bytes:
            frames = blocks
        step_pages = max(1, min((frames - least) // 2, STEP_BYTES // frame_bytes))
        return cls(pages, frames, reach, step_pages * page_size, page_bytes, frame_bytes)
