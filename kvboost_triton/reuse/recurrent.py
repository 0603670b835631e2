"""A running sequence's recurrent state, and the positions at which it leaves snapshots for later requests."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from kvboost_triton.cache.chunk import Chunk
from kvboost_triton.recurrence import StateUse
from kvboost_triton.text.prompts import TurnBoundaries

MARGIN = 8  # the last tokens of a text, which may change when it goes on: by merging, or with a template's header
NEAR = 32  # a snapshot is not worth its bytes so soon after another
FIRST = 12  # nor before so many tokens
SPACING = 2  # of the regular ones, as a multiple of the tokens whose KV weighs as much


def spacing(state_rows: int, chunk_size: int) -> int:
    return max(SPACING, -(-SPACING * state_rows // chunk_size)) * chunk_size


def choose_marks(
    resumed: int, length: int, turn_boundaries: TurnBoundaries, branches: Iterable[int], every: int
) -> list[int]:
    """Where to take snapshots of a prompt past `resumed`. Of two that are near, the first serves for both."""
    end = length - MARGIN if turn_boundaries.header_start is None else turn_boundaries.header_start
    marks = [resumed]
    wanted = {*range(every, end, every), turn_boundaries.system_end, *branches, end}
    for mark in sorted(mark for mark in wanted if resumed < mark <= end):
        if mark >= (marks[-1] + NEAR if marks[-1] else FIRST) or mark == turn_boundaries.header_start:
            marks.append(mark)
    return marks[1:]


class StateSlots:
    """Two slots, which a sequence's steps write in turn. So a step that fails or is thrown away spoils nothing."""

    def __init__(self, number: int, resumed: int, marks: Sequence[int], source: Chunk | None = None) -> None:
        self.source = source  # the snapshot that it has resumed from
        self.number = number
        self.marks = list(marks)
        self.last_snapshot = resumed
        self.slot = 2 * number if resumed else -1  # holds the state after all that has been committed
        self.is_invalid = False

    def reach(self, first: int, count: int, scratch_slots: int) -> int:
        """How many of `count` rows from position `first` one step can take, with so many slots for its snapshots."""
        inside = [mark - first for mark in self.marks if first < mark < first + count]
        return inside[scratch_slots] if len(inside) > scratch_slots else count

    def use(
        self, first: int, count: int, before: StateUse | None = None, scratch_slots: Iterator[int] | None = None
    ) -> StateUse:
        """The slots for rows from position `first`, of which `count` are to last. They may follow a step under way."""
        source = before.saves[-1][1] if before else self.slot
        rows = (mark - first - 1 for mark in self.marks if first < mark < first + count)
        return StateUse(
            source, [*zip(rows, scratch_slots or (), strict=False), (count - 1, max(source, 2 * self.number) ^ 1)]
        )

    def advance(self, first: int, use: StateUse) -> list[tuple[int, int]]:
        """Take a step in. Returns the position and the slot of each snapshot that it has made."""
        saved = [(first + row + 1, slot) for row, slot in use.saves]
        made = [(position, slot) for position, slot in saved if position in self.marks]
        self.slot = saved[-1][1]
        self.last_snapshot = made[-1][0] if made else self.last_snapshot
        self.marks = [mark for mark in self.marks if mark > saved[-1][0]]
        return made

    def spoil(self) -> None:
        self.is_invalid = True
