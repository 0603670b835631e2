"""Calls in every style, as templates and models write them, however the text is cut into tokens."""

import copy
import itertools
import json
import random
import re
import sys
import types
from typing import NamedTuple

import pytest

from kvboost_triton import Piece, tool_parsers
from kvboost_triton.text.reasoning import THINK, Marks, Thought
from kvboost_triton.text.unions import referent
from kvboost_triton.tool_parsers import values
from kvboost_triton.tool_parsers.answers import ChannelReader, Reader
from kvboost_triton.tool_parsers.scanner import Scanner
from tests.support import hostile_answers, tiny

END_OF_TURN = "<|endoftext|>"
SPECIAL = [END_OF_TURN, "<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|call|>", "<|eom|>"]
SPELLING = types.SimpleNamespace(special=dict(enumerate(SPECIAL)))
PROPERTIES = {"town": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = {"forecast": {"properties": PROPERTIES}, "clock": {}}
BERGEN = ("forecast", {"town": "Bergen", "days": 3})
OSLO = ("forecast", {"town": "Oslo", "days": 14})


def as_json(value):
    return json.dumps(value, ensure_ascii=False)


def as_gemma(value):
    if isinstance(value, str):
        return f'<|"|>{value}<|"|>'
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(as_gemma, value)) + "]"
    return "None" if value is None else json.dumps(value)


def unquoted(spell):
    return lambda value: value if isinstance(value, str) else spell(value)


class Style(NamedTuple):
    """How a template writes a call. NAME, PAIRS, KEY and VALUE stand for its parts."""

    parser: type
    call: str
    pair: str
    separator: str
    spell: object

    @property
    def has_channels(self):
        return self.parser is tool_parsers.Parser

    def write(self, name, arguments, spell=None):
        pair = self.pair.replace("KEY", "{0}").replace("VALUE", "{1}")
        pairs = (pair.format(key, (spell or self.spell)(value)) for key, value in arguments.items())
        return self.call.replace("NAME", name).replace("PAIRS", self.separator.join(pairs))


OBJECT = '{"name": "NAME", "arguments": {PAIRS}}'
JSON_PAIRS = '"KEY": VALUE', ", ", as_json
XML = "<tool_call>\n<function=NAME>\nPAIRS</function>\n</tool_call>", "<parameter=KEY>\nVALUE\n</parameter>\n", ""
GLM_PAIR = "<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>"
MUSE = '<atem:function_calls>\n<atem:invoke name="NAME">\nPAIRS</atem:invoke>\n</atem:function_calls>'
HARMONY = "<|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{PAIRS}<|call|>"
STYLES = {
    "Hermes": Style(tool_parsers.Hermes, f"<tool_call>\n{OBJECT}\n</tool_call>", *JSON_PAIRS),
    "XML": Style(tool_parsers.Xml, *XML, unquoted(as_json)),
    "XML with Python values": Style(tool_parsers.Xml, *XML, str),
    "GLM": Style(tool_parsers.Glm, "<tool_call>NAMEPAIRS</tool_call>", GLM_PAIR, "", unquoted(as_json)),
    "Gemma": Style(tool_parsers.Gemma, "<|tool_call>call:NAME{PAIRS}<tool_call|>", "KEY:VALUE", ",", as_gemma),
    "Mistral": Style(tool_parsers.Mistral, "[TOOL_CALLS]NAME[ARGS]{PAIRS}", *JSON_PAIRS),
    "Mistral with ids": Style(tool_parsers.Mistral, "[TOOL_CALLS]NAME[CALL_ID]a1b2c3d4e[ARGS]{PAIRS}", *JSON_PAIRS),
    "older Mistral": Style(tool_parsers.Mistral, f"[TOOL_CALLS] [{OBJECT}]", *JSON_PAIRS),
    "Pythonic": Style(
        tool_parsers.Pythonic, "<|tool_call_start|>[NAME(PAIRS)]<|tool_call_end|>", "KEY=VALUE", ", ", repr
    ),
    "OLMo": Style(tool_parsers.Olmo, "<function_calls>NAME(PAIRS)</function_calls>", "KEY=VALUE", ", ", as_json),
    "Llama 3": Style(tool_parsers.Llama3, OBJECT.replace("arguments", "parameters"), *JSON_PAIRS),
    "bare": Style(tool_parsers.Bare, f"{OBJECT}\n", *JSON_PAIRS),
    "gpt-oss": Style(tool_parsers.Parser, HARMONY, *JSON_PAIRS),
    "Muse": Style(
        tool_parsers.Parser,
        f"<|start|>assistant to=NAME<|message|>{MUSE}<|eom|>",
        '<atem:parameter name="KEY">VALUE</atem:parameter>\n',
        "",
        unquoted(as_json),
    ),
}
MARKED = [name for name, style in STYLES.items() if issubclass(style.parser, tool_parsers.Hermes)]
TAGGED = ["XML", "GLM", "Muse"]


class Answer(NamedTuple):
    calls: list
    text: str = ""
    thinking: str = ""


def read(style, text, offered=TOOLS, is_cut_off=False, separates=True, marks=THINK):
    """Read an answer whole, a character at a time and in seeded pieces. All three have to agree."""
    random_cuts = random.Random(text)
    answers = []
    for share_cut in 0, 1, 0.3:
        pieces = []
        for part in re.split(f"({'|'.join(map(re.escape, SPECIAL))})", text + ("" if is_cut_off else END_OF_TURN)):
            if part in SPECIAL:
                pieces.append(Piece(SPECIAL.index(part), "", None, True))
            elif part:
                cuts = [0, *(at for at in range(1, len(part)) if random_cuts.random() < share_cut), len(part)]
                pieces += [Piece(-1, part[start:stop], None, True) for start, stop in itertools.pairwise(cuts)]
        if style.has_channels:
            reader = ChannelReader(SPELLING, tool_parsers.Parser(), offered, True, None)
        else:
            reader = Reader(SPELLING, style.parser(offered), marks, False, separates, None)
        answers.append(answer_of(reader, pieces))
    assert answers[0] == answers[1] == answers[2]
    return answers[0]


def answer_of(reader, pieces):
    parts = [part for piece in [*pieces, None] for part in reader.read(piece)]
    functions = [part["function"] for part in parts if isinstance(part, dict)]
    return Answer(
        [(function["name"], json.loads(function["arguments"])) for function in functions],
        "".join(part for part in parts if isinstance(part, str)),
        "".join(part.text for part in parts if isinstance(part, Thought)),
    )


FRAGMENTS = [*"\"'\\{}[](),:=<>` \n\té😀a1", "None", "true", "'''", '"""', "\\n", "<think>", "</think>", "<b>x</b>"]


def random_value(rng, quotable, depth=0):
    """Return a value and its schema."""
    kind = rng.choice(["string", "string", "integer", "number", "boolean", "null", "array", "object"][: 8 - depth])
    if kind == "array":
        item, schema = random_value(rng, quotable, 2)
        return [item] * rng.randrange(3), {"type": kind, "items": schema}
    if kind == "object":
        return random_object(rng, quotable, depth + 1)
    scalars = {
        "string": "".join(rng.choices([*FRAGMENTS, *quotable], k=rng.randrange(7))),
        "integer": rng.randrange(-(10**20), 10**20) // 10 ** rng.randrange(21),
        "number": rng.uniform(-1, 1) * 10.0 ** rng.randrange(-30, 30),
        "boolean": rng.random() < 0.5,
        "null": None,
    }
    return scalars[kind], {"type": ["string", "null"] if kind == "null" else kind}


def random_object(rng, quotable, depth=0):
    keys = rng.sample(["a", "from", "-i", "file_path", "name", "größe"], rng.randrange(5))
    drawn = {key: random_value(rng, quotable, depth) for key in keys}
    properties = {key: schema for key, (_, schema) in drawn.items()}
    return {key: value for key, (value, _) in drawn.items()}, {"type": "object", "properties": properties}


@pytest.mark.parametrize("name", STYLES)
def test_what_a_template_writes_for_calls_parses_back_to_them(name):
    style = STYLES[name]
    # Gemma's strings have no escapes, so they cannot hold their own quotes. Special tokens are never in an argument.
    quoted_call = re.sub("|".join(map(re.escape, [*SPECIAL, '<|"|>'])), "", style.write(*OSLO))
    for seed in range(60):
        rng = random.Random(seed)
        drawn = {
            tool: random_object(rng, [quoted_call]) for tool in ["f", "mcp__a-b", "files.read"][: rng.randint(1, 3)]
        }
        calls = [(tool, arguments) for tool, (arguments, _) in drawn.items()]
        text = "".join(style.write(*call) for call in calls)
        answer = read(style, text, {tool: schema for tool, (_, schema) in drawn.items()}, is_cut_off=seed % 2)
        assert as_json(answer) == as_json(Answer(calls)), text  # as JSON, since True == 1


@pytest.mark.parametrize("name", STYLES)
def test_a_call_that_is_cut_off_is_text_and_the_one_before_it_arrives(name):
    style = STYLES[name]
    second = style.write(*OSLO)
    last_value_end = second.index("14") + 2
    for length in range(len(second)):
        cut = second[:length]
        if style.has_channels and re.search(r"<(\|\w*\|?)?$", cut):  # a special token comes whole
            continue
        answer = read(style, style.write(*BERGEN) + cut, is_cut_off=True)
        if length > last_value_end and answer.calls == [BERGEN, OSLO]:
            continue
        assert answer.calls == [BERGEN], cut
        assert answer.text.strip() == (cut.partition("<|message|>")[2] if style.has_channels else cut).strip()


@pytest.mark.parametrize("name", TAGGED)
def test_a_call_that_stops_after_a_value_is_whole_only_if_the_model_ended_its_turn(name):
    text = re.match(r"(?s).*3\s*</[^>]*>", STYLES[name].write(*BERGEN))[0]
    assert read(STYLES[name], text) == Answer([BERGEN])
    assert read(STYLES[name], text, is_cut_off=True).calls == []


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("older Mistral", '[TOOL_CALLS][{"name": "clock", "arguments": {}}, {"name": "clock", "argu'),
        ("Pythonic", "<|tool_call_start|>[clock(), forecast(town='Os"),
        ("OLMo", "<function_calls>clock()\nforecast(days=1"),
    ],
)
def test_the_first_call_of_a_list_that_is_cut_off_arrives(name, text):
    answer = read(STYLES[name], text, is_cut_off=True)
    assert answer.calls == [("clock", {})]
    assert answer.text
    assert text.endswith(answer.text)


@pytest.mark.parametrize("name", STYLES)
@pytest.mark.parametrize("after", ["One moment, please.", "Done (I hope).", "It's {not} over", "[1] See above"])
def test_text_may_follow_a_call(name, after):
    style = STYLES[name]
    call = style.write(*BERGEN).removesuffix("<|call|>").removesuffix("<|eom|>")
    answer = read(style, f"{call}\n\n{after}")
    assert (answer.calls, answer.text.strip()) == ([BERGEN], after)


@pytest.mark.parametrize("name", [name for name in STYLES if re.search(r"</|call\|>", STYLES[name].call)])
def test_any_one_closing_tag_may_be_left_out(name):
    style = STYLES[name]
    call = style.write(*BERGEN)
    closing_tags = list(
        re.finditer(r"</(?!arg_key)[^>]*>\n?|<tool_call\|>|<\|(?:tool_call_end|call|eom)\|>", call),
    )
    assert closing_tags
    for tag in closing_tags:
        broken = call[: tag.start()] + call[tag.end() :]
        assert read(style, broken) == Answer([BERGEN]), broken
        assert read(style, broken + style.write(*OSLO)) == Answer([BERGEN, OSLO]), broken


@pytest.mark.parametrize("name", [name for name in STYLES if name != "bare"])
def test_a_call_to_a_tool_that_was_not_offered_keeps_its_name(name):
    call = ("web.search", {"query": "rain", "count": 2})
    assert read(STYLES[name], STYLES[name].write(*call)) == Answer([call])


def test_a_message_to_a_function_is_text_if_no_tools_were_offered():
    style = STYLES["gpt-oss"]
    assert read(style, style.write(*BERGEN), {}) == Answer([], as_json(BERGEN[1]))


def test_under_a_grammar_a_message_to_another_recipient_names_its_function_in_its_body():
    text = "<|channel|>", "commentary to=browser", "<|message|>", STYLES["bare"].write(*BERGEN), "<|call|>"
    reader = ChannelReader(SPELLING, tool_parsers.Bare(TOOLS), TOOLS, True, None, has_grammar=True)
    assert answer_of(reader, [Piece(-1, piece, None, True) for piece in text]) == Answer([BERGEN])


@pytest.mark.parametrize("name", MARKED)
@pytest.mark.parametrize("marks", [THINK, Marks("<|channel>", "<channel|>", "thought")])
def test_calls_that_end_open_thinking_are_made_if_the_turn_ends_there(name, marks):
    style = STYLES[name]
    draft = style.write(*OSLO)
    call = style.write(*BERGEN)
    opening = marks.open + marks.label
    thought = f"Perhaps {draft}? No."
    assert read(style, f"{opening}{thought}\n{call}\n{call}\n", marks=marks) == Answer([BERGEN] * 2, "", thought)
    assert read(style, f"{opening}{thought}", marks=marks) == Answer([], "", thought)
    assert read(style, f"{opening}{call}{marks.close}", marks=marks) == Answer([], "", call)
    assert read(style, f"{opening}{call}", is_cut_off=True, marks=marks) == Answer([], "", call)


@pytest.mark.parametrize("name", MARKED)
@pytest.mark.parametrize("before", ["<think>Hm.", "Sure.\n<think>Hm."])
def test_open_thinking_may_end_in_a_call_also_where_it_stays_in_the_text(name, before):
    style = STYLES[name]
    text = before + style.write(*BERGEN)
    assert read(style, text, separates=False) == Answer([BERGEN], before)
    assert read(style, text, separates=False, is_cut_off=True) == Answer([], text)
    assert read(style, f"{text} or not", separates=False) == Answer([], f"{text} or not")


@pytest.mark.parametrize("name", ["gpt-oss", "Muse"])
def test_a_header_ends_the_thinking_before_it(name):
    text = "<|channel|>analysis<|message|>Hm." + STYLES[name].write(*BERGEN)
    assert read(STYLES[name], text) == Answer([BERGEN], "", "Hm.")


def test_a_header_that_is_never_closed_loses_no_message():
    style = STYLES["gpt-oss"]
    assert read(style, "<|channel|>final It rains.") == Answer([], "It rains.")
    assert read(style, style.write(*BERGEN).replace("<|message|>", "")) == Answer([BERGEN])


def test_a_channel_mark_that_is_spelt_out_is_text():
    reader = ChannelReader(SPELLING, tool_parsers.Parser(), TOOLS, False, None)
    text = "Write <|end|> or <|start|>."
    assert answer_of(reader, [Piece(-1, character, None, True) for character in text]) == Answer([], text)


@pytest.mark.parametrize("name", STYLES)
@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "array"}, "['red', \"it's\", None, (1, 2),]", ["red", "it's", None, [1, 2]]),
        ({"type": "object"}, "{'bold': True, 'path': r'\\d}'}", {"bold": True, "path": "\\d}"}),
        ({"type": "array", "items": {"type": "string"}}, "[red, 12, don't]", ["red", "12", "don't"]),
        ({"type": "object", "properties": {"zip": {"type": "string"}}}, "{zip: 150, n: 1}", {"zip": "150", "n": 1}),
        ({"type": "array"}, "['''a\n'b''', '\\x41\\d']", ["a\n'b", "A\\d"]),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "boolean"}, "False", False),
        ({"type": "boolean"}, "TRUE", True),
        ({"enum": ["low", "high"]}, "high", "high"),
        ({"anyOf": [{"type": "integer"}, {"const": "auto"}]}, "3", 3),
        ({"type": "string"}, "https://example.com/a?b=1", "https://example.com/a?b=1"),
        ({"type": "string"}, "0150", "0150"),
        ({}, "0150", "0150"),
        ({"type": "number"}, ".5", 0.5),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "string"}, "", ""),
        ({"type": "integer"}, "", None),
        ({"type": "array"}, "", []),
        ({"type": "object"}, "", {}),
    ],
)
def test_python_spellings_bare_words_and_empty_values_are_typed_by_the_schema(name, schema, written, value):
    style = STYLES[name]
    offered = {"f": {"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": schema}}}
    answer = read(style, style.write("f", {"a": written, "b": "1"}, spell=str), offered)
    assert as_json(answer) == as_json(Answer([("f", {"a": value, "b": 1})]))


@pytest.mark.parametrize("schema", [{}, {"type": ["string", "array"]}])
@pytest.mark.parametrize("text", ["[draft]", "(see above)", '"quoted"'])
def test_prose_in_brackets_stays_a_string_where_the_schema_allows_one(schema, text):
    style = STYLES["XML"]
    assert read(style, style.write("f", {"a": text}), {"f": {"properties": {"a": schema}}}).calls == [
        ("f", {"a": text})
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("Hermes", f'<tool_call>{{"name": "clock", "arguments": {empty}}}') for empty in ("null", '""', "None", "")),
        ("Gemma", "<|tool_call>call:clock<tool_call|>"),
        ("GLM", "<tool_call>clock"),
        ("Mistral", "[TOOL_CALLS]clock[ARGS]"),
        ("gpt-oss", "<|channel|>commentary to=functions.clock<|message|><|call|>"),
    ],
)
def test_arguments_that_are_left_out_are_empty(name, text):
    assert read(STYLES[name], text) == Answer([("clock", {})])


def test_half_a_surrogate_pair_stays_an_escape():
    (call,) = filter(None, tool_parsers.Mistral(TOOLS).feed('[TOOL_CALLS]clock[ARGS]{"a": "\\ud83d"}', True))
    assert call["function"]["arguments"].encode() == b'{"a": "\\ud83d"}'


@pytest.mark.parametrize("name", [name for name, style in STYLES.items() if not style.has_channels])
def test_a_damaged_answer_with_no_call_in_it_arrives_unchanged(name):
    style = STYLES[name]
    words = re.findall(r"<[^<>]*>|\[[A-Z_]+\]|\w+|.|\n", style.write(*BERGEN) * 2)
    texts_checked = 0
    for seed in range(150):
        rng = random.Random(seed)
        text = "".join(rng.choice(FRAGMENTS) if rng.random() < 0.3 else word for word in words)
        answer = read(style, text, separates=False, is_cut_off=seed % 2)
        if not answer.calls:
            assert answer.text == text
            texts_checked += 1
    assert texts_checked > 30


UNMARKED = STYLES["XML"].write(*BERGEN).removeprefix("<tool_call>\n").removesuffix("\n</tool_call>")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("XML", f"The form is:\n```xml\n{UNMARKED}\n```\nShall I?"),
        ("XML", f"~~~\n{UNMARKED}\n~~~"),
        ("XML", f"````\n```\n{UNMARKED}\n```\n````"),
        ("XML", "Write `` ` <function=clock></function> `` for it."),
        ("XML", "Use <function=name></function> to call."),
        ("XML", UNMARKED.replace("forecast", "other")),
        ("GLM", "Calls look like <tool_call>name</tool_call> here."),
        ("Gemma", "Calls look like <|tool_call>call:name{}<tool_call|> here."),
    ],
)
def test_an_example_of_a_call_is_text(name, text):
    assert read(STYLES[name], text) == Answer([], text)


@pytest.mark.parametrize("before", ["```\nx\n```", "Run `x`.", "A stray ` here.", "```x``` it is", "About ~~~ 3"])
def test_a_call_without_its_opening_mark_arrives_after_code(before):
    assert read(STYLES["XML"], f"{before}\n{UNMARKED}") == Answer([BERGEN], before)


@pytest.mark.parametrize("before", ["", "Let me see.", "Let me see\n"])
def test_a_call_without_arguments_to_another_tool_arrives_outside_a_sentence(before):
    assert read(STYLES["GLM"], f"{before}<tool_call>other</tool_call>") == Answer([("other", {})], before.strip())


@pytest.mark.parametrize("name", ["Mistral", "older Mistral"])
@pytest.mark.parametrize("after", ['{"name": "Bob"}', '{"name": "clock"}', 'Result:{"ok":true}'])
def test_data_after_a_call_is_no_second_call(name, after):
    assert read(STYLES[name], f"{STYLES[name].write(*BERGEN)}\n{after}") == Answer([BERGEN], after)


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize("keys", [("town", "days"), ("days", "town"), ("town",)])
def test_a_whole_call_may_quote_any_of_its_tags(name, keys):
    style = STYLES[name]
    tags = re.findall(r"<[^|>]*>", style.write("forecast", {"days": 1}))
    quotes = [*tags, style.pair.partition("VALUE")[0].replace("KEY", "days"), "".join(tags[1:3])]
    for quote, after in itertools.product(quotes, ["", "Done."]):
        call = ("forecast", {key: {"town": f"use {quote} here", "days": 3}[key] for key in keys})
        assert read(style, style.write(*call).removesuffix("<|eom|>") + after) == Answer([call], after), quote


@pytest.mark.parametrize("name", ["XML", "GLM"])
@pytest.mark.parametrize("count", [1, 7])
def test_text_and_calls_may_follow_a_call_that_lacks_a_closing_tag(name, count):
    style = STYLES[name]
    call = style.write(*BERGEN)
    for tag in re.finditer(r"</(?!arg_key)[^>]*>\n?", call):
        broken = (call[: tag.start()] + call[tag.end() :] + "\nNext.\n") * count
        for last, calls in ("", []), (style.write(*OSLO), [OSLO]):
            answer = read(style, broken + last)
            assert (answer.calls, answer.text.split()) == ([BERGEN] * count + calls, ["Next."] * count), broken


@pytest.mark.parametrize("name", ["XML", "GLM", "Gemma"])
def test_a_call_in_a_value_that_is_cut_off_is_not_made(name):
    style = STYLES[name]
    town = f"End with {style.parser.CLOSE} as in {style.write('clock', {})} and STOP"
    text = style.write("forecast", {"town": town}).partition("STOP")[0]
    assert read(style, text, is_cut_off=True) == Answer([], text)


@pytest.mark.parametrize("between", ["", "Next."])
@pytest.mark.parametrize(
    ("arguments", "calls"),
    [
        ('days:3,town:<|"|>Bergen', [BERGEN]),
        ('towns:[<|"|>Bergen]', [("forecast", {"towns": ["Bergen"]})]),
        ('town:<|"|>Bergen,days:3', []),
        ('town:<|"|>Bergen,note:<|"|>wet<|"|>', []),
    ],
)
def test_a_missing_quote_in_gemmas_call_costs_no_later_call(arguments, calls, between):
    style = STYLES["Gemma"]
    broken = f"<|tool_call>call:forecast{{{arguments}}}<tool_call|>{between}"
    text = between if calls else broken
    assert read(style, broken) == Answer(calls, text)
    assert read(style, broken + style.write(*OSLO)) == Answer([*calls, OSLO], text)


def test_an_invalid_escape_leaves_the_valid_ones_alone():
    text = r'[TOOL_CALLS]forecast[ARGS]{"town": "it\'s a\/b \\/ \d \ud83d\ude00"}'
    assert read(STYLES["Mistral"], text).calls == [("forecast", {"town": r"it's a/b \/ \d 😀"})]


@pytest.mark.parametrize("name", STYLES)
@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "integer"}, "5", 5),
        ({"type": "boolean"}, "true", True),
        ({"type": ["number", "null"]}, "null", None),
        ({"type": "array", "items": {"type": "integer"}}, '["1", 2]', [1, 2]),
        ({"type": "object", "properties": {"zip": {"type": "string"}}}, '{"zip": "1"}', {"zip": "1"}),
        ({"type": "integer"}, "many", "many"),
        ({"type": "integer"}, "true", "true"),
        ({"anyOf": [{"type": "integer"}, {}]}, "5", "5"),
    ],
)
def test_a_quoted_value_is_typed_where_the_schema_allows_no_string(name, schema, written, value):
    style = STYLES[name]
    offered = {"f": {"properties": {"a": schema, "b": {"items": {"type": ["string", "integer"]}}}}}
    answer = read(style, style.write("f", {"a": written, "b": ["5"]}, spell=as_json), offered)
    assert as_json(answer) == as_json(Answer([("f", {"a": value, "b": ["5"]})]))


_EACH_PAIR = "{% for key, value in call.arguments.items() %}"
_COMMA = "{{ ',' if not loop.last }}"
_UNQUOTED = "{{ value if value is string else value | tojson }}"
_KEYWORDS = "{{ call.name }}(" + _EACH_PAIR + "{{ key }}={{ value | tojson }}" + _COMMA + "{% endfor %})"
_GEMMA_VALUE = (
    '{% macro spell(item) %}{% if item is string %}<|"|>{{ item }}<|"|>{% elif item is mapping %}{{ "{" }}'
    "{% for key, value in item.items() %}{{ key }}:{{ spell(value) }}" + _COMMA + "{% endfor %}}"
    "{% elif item is sequence %}[{% for value in item %}{{ spell(value) }}" + _COMMA + "{% endfor %}]"
    "{% else %}{{ item | tojson }}{% endif %}{% endmacro %}"
)
CALL_TEMPLATES = {
    "Hermes": "<tool_call>\n{{ call | tojson }}\n</tool_call>",
    "XML": "<tool_call>\n<function={{ call.name }}>\n"
    + _EACH_PAIR
    + "<parameter={{ key }}>\n{{ value | tojson if value is mapping else value | string }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>",
    "GLM": "<tool_call>{{ call.name }}\n"
    + _EACH_PAIR
    + "<arg_key>{{ key }}</arg_key>\n<arg_value>"
    + _UNQUOTED
    + "</arg_value>\n{% endfor %}</tool_call>",
    "Gemma": _GEMMA_VALUE + "<|tool_call>call:{{ call.name }}{{ spell(call.arguments) }}<tool_call|>",
    "Mistral": "[TOOL_CALLS]{{ call.name }}[ARGS]{{ call.arguments | tojson }}",
    "Pythonic": "<|tool_call_start|>[" + _KEYWORDS + "]<|tool_call_end|>",
    "OLMo": "<function_calls>" + _KEYWORDS + "</function_calls>",
    "Llama 3": '{# <|start_header_id|>ipython #}{"name": "{{ call.name }}", '
    '"parameters": {{ call.arguments | tojson }}}',
    "gpt-oss": HARMONY.replace("NAME", "{{ call.name }}").replace("{PAIRS}", "{{ call.arguments | tojson }}"),
    "Muse": '<|start|>assistant to={{ call.name }}<|message|><atem:function_calls><atem:invoke name="{{ call.name }}">'
    + _EACH_PAIR
    + '<atem:parameter name="{{ key }}">'
    + _UNQUOTED
    + "</atem:parameter>\n{% endfor %}</atem:invoke></atem:function_calls><|eom|>",
}


@pytest.mark.parametrize("name", CALL_TEMPLATES)
def test_calls_that_a_tokenizer_renders_parse_back_in_the_style_that_its_template_shows(name):
    tokenizer = copy.deepcopy(tiny.TOKENIZER)
    each_call = "{% for call in messages[0].tool_calls | map(attribute='function') %}"
    tokenizer.chat_template = each_call + CALL_TEMPLATES[name] + "{% endfor %}"
    style = STYLES[name]
    assert (tool_parsers.style_of(tokenizer.chat_template) or tool_parsers.Parser) is style.parser
    for seed in range(30):
        rng = random.Random(seed)
        drawn = {tool: random_object(rng, []) for tool in ["f", "files.read"]}
        calls = [(tool, arguments) for tool, (arguments, _) in drawn.items()]
        tool_calls = [{"function": {"name": tool, "arguments": arguments}} for tool, arguments in calls]
        text = tokenizer.apply_chat_template([{"role": "assistant", "tool_calls": tool_calls}], tokenize=False)
        answer = read(style, text, {tool: schema for tool, (_, schema) in drawn.items()})
        assert as_json(answer) == as_json(Answer(calls)), text


def work_of(form, text):
    """Count the functions that reading an answer calls, and the characters that its scanners hold or join."""
    work = 0

    def count(frame, event, result):
        nonlocal work
        work += 1
        if event == "return" and isinstance(result, str):
            work += len(result)
        if event == "call" and frame.f_code is Scanner.feed.__code__:
            work += len(frame.f_locals["self"]._text)

    reader = hostile_answers.reader_of(form)
    pieces = hostile_answers.tokens_of(text)
    sys.setprofile(count)
    try:
        for piece in [*pieces, None]:
            list(reader.read(piece))
    finally:
        sys.setprofile(None)
    return work


@pytest.mark.parametrize("name", hostile_answers.FORMS)
def test_work_grows_in_step_with_the_answer(name):
    form = hostile_answers.FORMS[name]
    shorter = hostile_answers.hostile_answers(form, 500)
    for kind, longer in hostile_answers.hostile_answers(form, 2500).items():
        work_per_character = [work_of(form, text) / len(text) for text in (shorter[kind], longer)]
        assert work_per_character[1] < 1.5 * work_per_character[0], kind


def test_many_references_to_a_huge_union_cost_bounded_work(monkeypatch):
    visited = []
    monkeypatch.setattr(values, "referent", lambda schema, root: visited.append(1) or referent(schema, root))
    keys = [f"key{number}" for number in range(300)]
    union = {"anyOf": [{"type": "integer"} for _ in range(2000)]}
    schema = {"properties": {key: {"$ref": "#/$defs/a"} for key in keys}, "$defs": {"a": union}}
    arguments = dict.fromkeys(keys, 1)
    (call,) = filter(None, tool_parsers.Xml({"f": schema}).feed(STYLES["XML"].write("f", arguments), True))
    assert json.loads(call["function"]["arguments"]) == arguments
    assert 2000 < len(visited) <= values.MAX_SCHEMA_ENTRIES
