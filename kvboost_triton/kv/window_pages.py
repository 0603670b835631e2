"""How a pool's memory is divided where some layers see only a window.

Such layers' part of a page is kept apart, in a **frame**, and there are fewer frames than pages. A page that has fallen
behind every request's window can lose its frame, and keep the other layers' KV.
"""

from __future__ import annotations

import math
from typing import NamedTuple

# The share of the blocks that keep a frame. The bytes of the other frames become more pages.
MOST_FRAMES = 0.9  # where that leaves pages for the longest context
USUAL_FRAMES = 0.6
FEWEST_FRAMES = 0.35  # where only fewer than usual leave pages for LONG_CONTEXT tokens
LONG_CONTEXT = 32768
MOST_PAGES = 8  # for each block
LEAST_WINDOWS = 4  # a context of no more windows has too little behind them to pay for the frames that are given up
STEP_BYTES = 512 << 20  # of frames, that a request fills in one step
SLACK = 32  # a request holds so many tokens more than its window, since its next turn may branch off a little earlier


class Sizes(NamedTuple):
    page: int  # these four in tokens
    chunk: int
    context: int
    reach: int  # of the widest window; 0 if no layer has one
    page_bytes: int  # without the layers that have a window
    window_page_bytes: int


class WindowLayout(NamedTuple):
    pages: int
    frames: int
    reach: int
    step_rows: int  # the most that one request computes in a step
    page_bytes: int
    window_page_bytes: int

    @classmethod
    def of(cls, blocks: int, sizes: Sizes) -> WindowLayout | None:
        """Divide the bytes of `blocks` pages for all layers. None where that is not worth it."""
        page, chunk, context, reach, page_bytes, window_page_bytes = sizes
        if not reach or context <= reach * (LEAST_WINDOWS if page_bytes else 1):
            return None

        def frames_beside(tokens: int) -> int:
            return blocks - math.ceil((-(-tokens // page) + 1 - blocks) * page_bytes / window_page_bytes)

        frames = int(min(max(frames_beside(context), USUAL_FRAMES * blocks), MOST_FRAMES * blocks))
        if context >= LONG_CONTEXT and FEWEST_FRAMES * blocks <= frames_beside(LONG_CONTEXT) < frames:
            frames = frames_beside(LONG_CONTEXT)
        # A request also holds the chunk in which its window begins, and may borrow one and a page to copy from.
        least = -(-(reach + SLACK + 2 * chunk) // page) + 2
        frames = max(frames, least + 2 * chunk // page)
        more = (blocks - frames) * window_page_bytes // max(page_bytes, 1)
        if (pages := min(blocks + more, MOST_PAGES * blocks, ((1 << 31) - 1) // page)) <= blocks:
            return None
        frames = frames if page_bytes else blocks
        step_pages = max(1, min((frames - least) // 2, STEP_BYTES // window_page_bytes))
        return cls(pages, frames, reach, step_pages * page, page_bytes, window_page_bytes)
