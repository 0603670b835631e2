"""A caller's handle on a request, and the channel through which the scheduler feeds it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from concurrent.futures import Future

from kvboost_triton.results import GenerationResult, Piece, Progress


class Channel:
    """Carries an answer from the scheduler, which never waits, to its readers, who each see all of it."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.pieces: list[Piece] = []
        self.outcome: Future[GenerationResult] = Future()
        self._wakers: set[Callable[[], object]] = set()

    def put(self, piece: Piece) -> None:
        self.pieces.append(piece)
        self._wake()

    def close(self, outcome: GenerationResult | BaseException) -> None:
        if isinstance(outcome, BaseException):
            self.outcome.set_exception(outcome)
        else:
            self.outcome.set_result(outcome)
        self._wake()

    def _wake(self) -> None:
        for waker in self._wakers.copy():
            with contextlib.suppress(RuntimeError):  # a reader's event loop has closed
                waker()

    def poll(self, waker: Callable[[], object]) -> Iterator[Piece | None]:
        """Yield every piece, and None whenever the reader should wait for `waker` to be called."""
        self._wakers.add(waker)
        try:
            read = 0
            while True:
                closed = self.outcome.done()
                if read < len(self.pieces):
                    yield self.pieces[read]
                    read += 1
                elif closed:
                    self.outcome.result()
                    return
                else:
                    yield None
        finally:
            self._wakers.discard(waker)


class Generation:
    """A request under way. Iterate over it, with `for` or `async for`, to get its text as it comes."""

    def __init__(self, channel: Channel, cancel: Callable[[], None], before_waiting: Callable[[], None]) -> None:
        self._before_waiting = before_waiting
        self._channel = channel
        self._cancel = cancel
        self._outcome = channel.outcome
        self.progress = channel.progress

    def result(self, timeout: float | None = None) -> GenerationResult:
        """Wait for the end. Ctrl-C cancels the request; a timeout leaves it running."""
        if not self._outcome.done():
            self._before_waiting()
        with self._cancelling_on(KeyboardInterrupt):
            return self._outcome.result(timeout)

    def cancel(self) -> None:
        """Stop after the current step. The result then holds what was generated so far."""
        self._cancel()

    def __iter__(self) -> Iterator[str]:
        yield from (piece.text for piece in self.iter_pieces() if piece.text)
        self.result()

    async def __aiter__(self) -> AsyncIterator[str]:
        async with contextlib.aclosing(self.pieces()) as pieces:
            async for piece in pieces:
                if piece.text:
                    yield piece.text

    async def pieces(self) -> AsyncGenerator[Piece, None]:
        """Yield each token as it comes. Once this ends, `result()` does not wait."""
        arrival = asyncio.Event()
        with self._cancelling_on(asyncio.CancelledError):
            for piece in self._channel.poll(
                functools.partial(asyncio.get_running_loop().call_soon_threadsafe, arrival.set)
            ):
                if piece is None:
                    await arrival.wait()
                    arrival.clear()
                else:
                    yield piece
            await asyncio.shield(asyncio.wrap_future(self._outcome))

    def iter_pieces(self) -> Iterator[Piece]:
        """Yield each token as it comes, as `pieces` does, for a caller that has no event loop."""
        arrival = threading.Event()
        for piece in self._channel.poll(arrival.set):
            if piece is None:
                self._before_waiting()
                with self._cancelling_on(KeyboardInterrupt):
                    arrival.wait()
                arrival.clear()
            else:
                yield piece

    def deliver_tokens(self, on_token: Callable[[int], object], *, background: bool) -> None:
        """Call `on_token` with each token, off the scheduler's thread, so that it can be slow or use the engine."""
        outcome: Future[GenerationResult] = Future()
        self._outcome = outcome

        def work() -> None:
            try:
                for piece in self.iter_pieces():
                    if piece.token is not None:
                        on_token(piece.token)
                outcome.set_result(self._channel.outcome.result())
            except BaseException as error:  # result() raises it
                self.cancel()
                outcome.set_exception(error)

        if background:
            threading.Thread(target=work, name="kvboost-on-token", daemon=True).start()
        else:
            work()

    @contextlib.contextmanager
    def _cancelling_on(self, interruption: type[BaseException]) -> Iterator[None]:
        try:
            yield
        except interruption:
            self.cancel()
            raise
