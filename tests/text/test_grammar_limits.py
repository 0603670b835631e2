"""The bounds on compiling a grammar and on following it."""

import itertools
import os
import pathlib
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest

from bench.schemas import heavy_schemas
from kvboost_triton.results import GrammarFailed
from kvboost_triton.text import constraint as constraints
from kvboost_triton.text import grammar, grammar_helper, grammar_process, lark
from kvboost_triton.text.grammar import Guide
from kvboost_triton.text.layouts import AnswerLayout, JsonValue
from tests.support.grammars import allowed, compiler, constraint, follows, lenient

pytest.importorskip("llguidance")

ENDLESS = heavy_schemas(1)["pattern properties"]  # llguidance needs minutes for it
SMALL_NUMBER = {"type": "integer", "maximum": 5}


def strict(schema):
    return Guide(AnswerLayout(JsonValue(schema)))


def calls_of(monkeypatch, owner, name):
    """Return a list that gets the arguments of each call to a function."""
    calls = []
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


def test_a_keyword_that_takes_too_long_is_named_or_left_out():
    schema = {"type": "object", "properties": {"map": ENDLESS, "n": SMALL_NUMBER}}
    with pytest.raises(ValueError, match=r"#/properties/map/patternProperties: it takes too much time"):
        constraint(schema)
    assert allowed(lenient(schema), '{"map": {"p1_": "a"}, "n": 5}', '{"n": 6}') == [True, False]


def test_a_chain_that_overflows_the_stack_ends_only_the_helper():
    def link(number):
        schema = {"$ref": f"#/$defs/{number + 1}"}
        for _ in range(50):
            schema = {"anyOf": [schema]}
        return schema

    schema = {**link(-1), "$defs": {str(number): link(number) for number in range(240)} | {"240": {}}}
    with pytest.raises(ValueError, match="too much time or memory"):
        constraint(schema)
    assert allowed(SMALL_NUMBER, "5") == [True]


def test_a_compilation_delays_no_other_and_ends_when_it_is_cancelled(monkeypatch):
    monkeypatch.setattr(grammar_process, "_idle", [])
    is_stuck = threading.Event()
    helpers = []
    ask = grammar_process._HelperProcess.ask

    def stuck_once(helper, *arguments):
        if not is_stuck.is_set():
            helpers.append(helper)
            is_stuck.set()
            helper.process.wait(60)  # it has no request, so only a kill ends it
        return ask(helper, *arguments)

    monkeypatch.setattr(grammar_process._HelperProcess, "ask", stuck_once)
    using = compiler()
    guide = strict(ENDLESS)
    with ThreadPoolExecutor(1) as thread:
        compiling = thread.submit(constraint, guide, using)
        assert is_stuck.wait(60)
        assert follows(constraint(SMALL_NUMBER, using), "5")
        assert not compiling.done()
        guide.cancel()
        with pytest.raises(CancelledError, match="request has ended"):
            compiling.result()
    assert helpers[0].process.returncode < 0
    grammar_process.close_idle()


def test_a_cancellation_does_not_wait_for_the_compilation_in_this_process(monkeypatch):
    guide = strict(SMALL_NUMBER)
    may_end = threading.Event()
    has_ended = threading.Event()

    def slow(*_):
        guide.cancel()
        may_end.wait(60)
        has_ended.set()

    monkeypatch.setattr(lark, "matcher", slow)
    with pytest.raises(CancelledError):
        constraint(guide)
    assert not has_ended.is_set()
    may_end.set()


def test_the_choices_of_a_request_share_one_compilation_and_no_state(monkeypatch):
    compiled = calls_of(monkeypatch, lark, "matcher")
    assert allowed(strict({"enum": ["ab", "cd"]}), '"ab"', '"cd"', '"ad"') == [True, True, False]
    assert len(compiled) == 1


def test_a_schema_is_tried_once_for_each_salt_and_user(monkeypatch):
    tried = calls_of(monkeypatch, grammar, "write_grammars")
    using = compiler()
    counts = []
    for options in {}, {}, {"cache_salt": "a"}, {"cache_salt": "a", "user": "b"}, {}:
        constraint(SMALL_NUMBER, using, **options)
        counts.append(len(tried))
    assert counts == [1, 1, 2, 3, 3]


def test_a_helper_that_died_while_idle_is_replaced():
    constraint(SMALL_NUMBER)
    for helper in grammar_process._idle:
        helper.process.kill()
        helper.process.wait()
    assert allowed(SMALL_NUMBER, "5", "6") == [True, False]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_helper_yields_to_the_engine_and_more_so_in_a_slow_request(monkeypatch):
    monkeypatch.setattr(grammar_process, "_idle", [])
    constraint(SMALL_NUMBER)
    threads = pathlib.Path(f"/proc/{grammar_process._idle[0].process.pid}/task")
    quick, slow = (min(os.nice(0) + steps * grammar_helper.NICENESS, 19) for steps in (1, 2))

    def nicest():
        return max(os.getpriority(os.PRIO_PROCESS, int(one.name)) for one in threads.iterdir())

    assert nicest() == quick
    guide = strict(ENDLESS)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(constraint, guide)
        while (niceness := nicest()) == quick < slow:  # this fails when the helper is ended
            time.sleep(0.01)
        guide.cancel()
    assert niceness == slow


@pytest.mark.slow
def test_the_helper_imports_neither_torch_nor_numpy():
    script = (
        "import sys, kvboost_triton.text.grammar_helper; sys.exit('torch' in sys.modules or 'numpy' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_schema_compiles_with_little_address_space_to_spare():
    script = """
import pathlib, resource
from tests.support.grammars import compiler, constraint
using = compiler()
using.prepare()
size = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + (300 << 20),) * 2)
constraint({"type": "boolean"}, using)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_masks_that_take_too_long_end_a_strict_answer_and_free_another(monkeypatch):
    clock = itertools.count(step=0.04)
    monkeypatch.setattr(constraints, "time", types.SimpleNamespace(thread_time=lambda: next(clock)))
    schema = {"type": "string", "pattern": "^a*$"}
    with pytest.raises(GrammarFailed, match="too long at each token"):
        allowed(schema, '"aaaaaaaaaaaa"')
    assert allowed(lenient(schema), '"b"') == [False]
    assert allowed(lenient(schema), '"aaaaaaab"') == [True]


def test_the_choices_of_a_request_share_the_time_for_masks(monkeypatch):
    clock = itertools.count(step=0.04)
    monkeypatch.setattr(constraints, "time", types.SimpleNamespace(thread_time=lambda: next(clock)))
    with pytest.raises(GrammarFailed, match="too long at each token"):
        allowed(strict(SMALL_NUMBER), *["5"] * 8)


def test_a_grammar_that_fails_on_the_way_gives_way_to_plain_json_unless_it_is_strict():
    schema = heavy_schemas(1)["long pattern"]
    with pytest.raises(GrammarFailed, match="has failed"):
        allowed(schema, f'"{"a" * 50}"')
    assert allowed(lenient(schema), f'"{"a" * 50}"', f'"{"a" * 50}') == [True, False]


@pytest.mark.parametrize("schema", [{"const": "ab" * 150_000}, {"type": "string", "pattern": "^((a{99}){99}){99}$"}])
def test_a_long_fixed_text_is_not_worked_out_in_one_mask(schema):
    grammars = [lark.of_values(lark.of_schema(one), ()) for one in (schema, {"const": "ab"})]
    vocabulary = compiler().prepare()
    assert [len(lark.matcher(vocabulary, one).compute_ff_tokens()) for one in grammars] == [0, 4]
