"""Reads the body of a message to a function: gpt-oss's is JSON, and Muse's is XML."""

from __future__ import annotations

from kvboost_triton.tool_parsers.calls import CallBuilder, Markup, NoCall, parse_or_refuse
from kvboost_triton.tool_parsers.literals import take_bracketed
from kvboost_triton.tool_parsers.scanner import Reading, Scanner
from kvboost_triton.tool_parsers.styles import read_tagged_call, read_tagged_name
from kvboost_triton.tool_parsers.tags import TagSet

_MUSE = TagSet(
    block_open="<atem:function_calls>",
    block_close="</atem:function_calls>",
    function_open='<atem:invoke name="',
    function_close="</atem:invoke>",
    key_open='<atem:parameter name="',
    key_close='">',
    value_open="",
    value_close="</atem:parameter>",
)


def read_message(recipient: str, builder: CallBuilder, scanner: Scanner) -> Reading[None]:
    """Emit the calls in a message, and then whatever else it holds as text."""
    yield from scanner.take_space()
    try:
        if (yield from scanner.peek("{")):
            text = yield from take_bracketed(scanner)
            call = builder.call(recipient, parse_or_refuse(text or ""))
            scanner.emit(Markup(scanner.release(), call))
        elif not (yield from scanner.next_character()) and not scanner.is_cut_off:
            call = builder.call(recipient, {})
            scanner.emit(Markup(scanner.release(), call))
        else:
            yield from _read_invocations(recipient, builder, scanner)
    except NoCall:
        scanner.emit(scanner.release())
    else:
        yield from scanner.take_space()
        if not (yield from scanner.next_character()):
            scanner.emit(Markup(scanner.release()))
    yield from scanner.take_until(sink=scanner.emit)


def _read_invocations(recipient: str, builder: CallBuilder, scanner: Scanner) -> Reading[None]:
    while (yield from scanner.peek(_MUSE.block_open, _MUSE.function_open)):
        yield from scanner.take(_MUSE.block_open)
        yield from scanner.take_space()
        name = recipient
        if (yield from scanner.peek(_MUSE.function_open)):
            name = (yield from read_tagged_name(scanner, _MUSE)).removeprefix("functions.")
        call = yield from read_tagged_call(scanner, name, _MUSE, builder)
        scanner.emit(Markup(scanner.release(), call))
        yield from scanner.take_space()
        if (yield from scanner.take(_MUSE.block_close)):
            scanner.emit(Markup(scanner.release()))
            yield from scanner.take_space()
