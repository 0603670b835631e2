"""Where some layers see only a window, a sequence holds frames for that alone, and a prefix needs no more of them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from kvboost_triton.batch import Ints
from kvboost_triton.cache.chunk import Chunk
from kvboost_triton.cache.store import ABSENT, NO_LIMIT, ChunkStore, Prefix
from kvboost_triton.kv.window_pages import SLACK


def resumable(prefix: Prefix, store: ChunkStore, is_whole: Callable[[Chunk], bool], resident: int) -> Prefix:
    """The longest start of a prefix whose last window can be had whole, as can all that lies past `resident`."""
    assert store.window_pages
    reach = store.window_pages.layout.window
    size = store.page_size
    length = 0
    whole_from = 0
    for chunk in prefix.chunks:
        if is_whole(chunk):
            if whole_from <= max(0, (end := min(chunk.stop, prefix.length)) - reach):
                length = end
        elif (whole_from := chunk.stop) > resident:
            break
    chunks = prefix.chunks[: -(-length // store.chunk_size)]
    pages = prefix.pages[: -(-length // size)]
    for chunk in chunks[max(0, length - reach) // store.chunk_size :]:
        for index in range(chunk.start // size, -(-min(chunk.stop, length) // size)) if chunk.window_evicted else ():
            pages[index] = ABSENT  # it comes from a tier
    return Prefix(length, chunks, pages)


class WindowAllocation:
    """The frames that one sequence holds: those of its pages from `low` to `high`, and some while it is filled."""

    def __init__(self, store: ChunkStore, cached: int, step_rows: int, resumes: Sequence[int]) -> None:
        """`resumes` are the positions from which another request is likely to go on."""
        assert store.window_pages
        self._store = store
        self._frames = store.window_pages
        self._cached = cached
        self._step_rows = min(self._frames.layout.step_rows, step_rows or NO_LIMIT)
        self.low = self.high = self._first_page(cached)
        self._held: dict[int, int] = {}  # pages, by their index in the sequence's
        self._borrowed: list[int] = []
        self._source: list[int] = []
        self._spare = 0
        chunk_pages = store.chunk_size // store.page_size
        self._worth_keeping = [range(self._first_page(at - SLACK), self._pages(at) + chunk_pages) for at in resumes]

    @property
    def stop(self) -> int:
        """The first position that has no frame yet."""
        return self.high * self._store.page_size

    def begin(self, table: Ints, page_count: int, source: Sequence[int], spare: int) -> bool:
        """Hold the frames of the shared pages and of a `source` to copy. False if the rest would leave too few."""
        frames = self._frames
        split = self._frames.layout
        shared = {index: int(table[index]) for index in range(self.low, page_count) if table[index] != ABSENT}
        most = self._pages(split.window + SLACK + self._store.chunk_size + self._step_rows) + 1
        needed = min(max(page_count - self.low, 0), most) - len(shared) + len(table) - page_count
        if frames.available - sum(map(frames.is_idle, [*shared.values(), *source])) < needed + spare:
            return False
        self._held = shared
        self._source = list(source)
        self._spare = spare
        frames.hold([*shared.values(), *source])
        return True

    def has_room_for(self, page_count: int) -> bool:
        """Whether all the pages ahead can have frames at once, as moved text needs."""
        return page_count - self.low - len(self._held) + self._spare <= self._frames.available

    def fill(self, table: Ints, page_count: int, sources: Sequence[Chunk], wanted: Collection[Chunk]) -> None:
        """Take frames for the first step, or with `sources` of moved text for all, and for the borrowed pages."""
        self._frames.keep(page for chunk in sources for page in chunk.pages)
        high = page_count if sources else min(page_count, self._pages(self._cached + self._step_rows))
        self._extend(table.tolist(), high, wanted)
        self._store.take_window_pages(borrowed := table[page_count:].tolist(), wanted)
        self._borrowed += borrowed

    def end_copy(self) -> None:
        while self._source:
            self._store.release_window_page(self._source.pop(), keep=True)

    def end_fill(self) -> None:
        while self._borrowed:
            self._store.release_window_page(self._borrowed.pop(), keep=True)

    def slide(self, pages: Sequence[int], computed: int, length: int, ahead: int) -> bool:
        """Let go of what is behind the window, and take frames for the next step. False if there are too few."""
        for index in range(self.low, low := max(self.low, self._first_page(computed - SLACK))):
            if index in self._held:
                keep = any(index in kept for kept in self._worth_keeping)
                self._store.release_window_page(self._held.pop(index), keep)
        self.low, high = low, min(len(pages), self._pages(min(length, computed + self._step_rows) + ahead))
        if high - max(self.high, low) > self._frames.available:
            return False
        if high > self.high:
            self._extend(pages, high, ())
        return True

    def end(self) -> None:
        self.end_fill()
        for page in self._held.values():
            self._store.release_window_page(page, keep=True)
        self._held.clear()

    def _extend(self, pages: Sequence[int], high: int, wanted: Collection[Chunk]) -> None:
        fresh = {index: pages[index] for index in range(max(self.low, self.high), high) if index not in self._held}
        self._store.take_window_pages(list(fresh.values()), wanted)
        self._held = self._held | fresh
        self.high = max(self.high, high)

    def _first_page(self, position: int) -> int:
        """The first page of the chunk in which a position's window begins. A chunk is of use only whole."""
        start = max(0, position - self._frames.layout.window)
        return (start - start % self._store.chunk_size) // self._store.page_size

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self._store.page_size)
