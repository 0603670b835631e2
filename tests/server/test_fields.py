"""The fields of each API. Every body and event is validated strictly against the official client's own type."""

import base64
import functools
import json
import re

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from kvboost_triton.text.tool_results import FAILED
from tests.support.clients import call
from tests.support.scripted_server import CALL, FUNCTION, KEY, SCRIPT, post, says

anthropic = pytest.importorskip("anthropic")
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
COMPLETIONS = "/v1/completions"
TYPES = {
    CHAT: (ChatCompletion, ChatCompletionChunk),
    COMPLETIONS: (openai.types.Completion, openai.types.Completion),
    RESPONSES: (Response, ResponseStreamEvent),
    MESSAGES: (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
}
adapter = functools.cache(pydantic.TypeAdapter)


def validated(kind, value):
    adapter(kind).validate_json(json.dumps(value), strict=True)
    return value


@pytest.fixture(scope="module")
def server(scripted):
    return scripted


@pytest.fixture
def ask(server):
    """Sends a request, and returns its validated answer or events."""

    def answer(path, **body):
        status, found = post(server, path, **body)
        assert status == 200, found
        if not body.get("stream"):
            return validated(TYPES[path][0], found)
        events = [json.loads(data) for data in re.findall(r"^data: (\{.*)", found, re.M) if data != '{"type":"ping"}']
        if path == COMPLETIONS:  # the client has no type for a chunk, in which OpenAI too sends no reason yet
            for choice in (choice for event in events for choice in event["choices"]):
                choice["finish_reason"] = choice["finish_reason"] or "stop"
        return [validated(TYPES[path][1], event) for event in events]

    return answer


@pytest.fixture
def refusal(server):
    def message(path, **body):
        status, found = post(server, path, **body)
        assert status == 400, found
        return found["error"]["message"]

    return message


def with_tools(path, text, names=("book",)):
    functions = [FUNCTION | {"name": name} for name in names]
    if path == CHAT:
        return {"messages": says(text), "tools": [{"type": "function", "function": one} for one in functions]}
    if path == RESPONSES:
        return {"input": text, "tools": [{"type": "function", **one} for one in functions]}
    tools = [{"name": one["name"], "input_schema": one["parameters"]} for one in functions]
    return {"messages": says(text), "tools": tools, "max_tokens": 500}


def called(path, answer):
    if path == CHAT:
        return [one["function"]["name"] for one in answer["choices"][0]["message"].get("tool_calls", ())]
    return [item["name"] for item in answer["output" if path == RESPONSES else "content"] if "name" in item]


def computed_tokens(path, answer):
    usage = answer["usage"]
    if path == CHAT:
        return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
    return usage["input_tokens_details"]["cache_write_tokens"] if path == RESPONSES else usage["input_tokens"]


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_thinking_text_and_a_call_have_the_official_types(path, ask):
    body = with_tools(path, SCRIPT)
    if path == CHAT:
        body |= {"logprobs": True, "top_logprobs": 2, "stream_options": {"include_usage": True}}
    answer = ask(path, **body)
    assert (called(path, answer), answer["exact"]) == (["book"], True)
    assert '"name": "book"' in json.dumps(ask(path, **body, stream=True))


def test_completions_custom_tools_and_namespaces_have_the_official_types(ask):
    body = {"prompt": "Go", "max_tokens": 3, "ignore_eos": True, "logprobs": 2, "n": 2}
    assert len(ask(COMPLETIONS, **body)["choices"]) == 2
    assert ask(COMPLETIONS, **body, stream=True, stream_options={"include_usage": True})[-1]["usage"]
    space = {"type": "namespace", "name": "js", "tools": [{"type": "custom", "name": "run"}]}
    text = '~</think><tool_call>{"name": "js__run", "arguments": {"input": "1"}}</tool_call>~'
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [space, {"type": "web_search"}]}
    events = ask(RESPONSES, input=text, tools=[space, {"type": "web_search"}], tool_choice=choice, stream=True)
    assert called(RESPONSES, events[-1]["response"]) == ["run"]


def test_models_counts_and_errors_have_the_official_types(server):
    listed = call(server, "/v1/models", **{"x-api-key": KEY})[1]
    for kind in openai.types.Model, anthropic.types.ModelInfo:
        assert validated(kind, listed["data"][0])["id"] == "tiny"
    with anthropic.Anthropic(base_url=server.url, api_key=KEY) as claude:
        assert [model.id for model in claude.models.list()] == ["tiny"]
    validated(anthropic.types.MessageTokensCount, post(server, f"{MESSAGES}/count_tokens", messages=says("a"))[1])
    validated(anthropic.types.ErrorResponse, post(server, MESSAGES)[1])
    validated(openai.types.ErrorObject, post(server, CHAT)[1]["error"])


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_tool_choice_none_keeps_the_prompt_and_returns_no_call(path, ask):
    body = with_tools(path, f"~</think>{CALL}~")
    assert called(path, ask(path, **body)) == ["book"]
    answer = ask(path, **body, tool_choice={"type": "none"} if path == MESSAGES else "none")
    assert (called(path, answer), computed_tokens(path, answer)) == ([], 1)


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_allowed_tools(path, ask, refusal):
    def allowing(name, mode="auto"):
        if path == RESPONSES:
            return {"type": "allowed_tools", "mode": mode, "tools": [{"type": "function", "name": name}]}
        tools = [{"type": "function", "function": {"name": name}}]
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}

    body = with_tools(path, f"~</think>{CALL}{CALL.replace('book', 'pay')}~", ["book", "pay"])
    assert called(path, ask(path, **body)) == ["book", "pay"]
    answer = ask(path, **body, tool_choice=allowing("pay"))
    assert (called(path, answer), computed_tokens(path, answer)) == (["pay"], 1)
    assert called(path, ask(path, **body, tool_choice=allowing("pay"), parallel_tool_calls=False)) == ["pay"]
    assert set(called(path, ask(path, **body, tool_choice=allowing("pay", "required")))) == {"pay"}
    assert "allows fly, which is not among" in refusal(path, **body, tool_choice=allowing("fly"))


@pytest.mark.parametrize("stream", [False, True])
def test_warming_calls_generate_nothing_and_fill_the_cache(stream, ask):
    body = {"messages": says(f"Warm this, {stream}."), "cache_salt": f"messages {stream}", "diagnostics": {}}
    warmed = ask(MESSAGES, **body, max_tokens=0, stream=stream)
    if stream:
        assert [event["type"] for event in warmed] == ["message_start", "message_delta", "message_stop"]
    else:
        assert (warmed["content"], warmed["stop_reason"], warmed["usage"]["output_tokens"]) == ([], "max_tokens", 0)
    assert computed_tokens(MESSAGES, ask(MESSAGES, **body, max_tokens=1)) == 1

    body = {"input": "Warm this too.", "cache_salt": f"responses {stream}", "max_output_tokens": 1}
    warmed = ask(RESPONSES, **body, prompt_cache_options={"prewarm": True, "ttl": "30m"}, stream=stream)
    warmed = warmed[-1]["response"] if stream else warmed
    assert (warmed["output"], warmed["status"], warmed["usage"]["output_tokens"]) == ([], "completed", 0)
    assert computed_tokens(RESPONSES, warmed) == warmed["usage"]["input_tokens"]
    assert computed_tokens(RESPONSES, ask(RESPONSES, **body)) == 1


def test_why_an_answer_was_cut(ask):
    messages = says("a" * 1900 + f"~{'b' * 90}~")
    reasons = [ask(MESSAGES, messages=messages, max_tokens=limit)["stop_reason"] for limit in (5, 900)]
    assert reasons == ["max_tokens", "model_context_window_exceeded"]
    events = ask(RESPONSES, input="~Hm.</think>A long answer.~", max_output_tokens=8, stream=True)
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert [item["status"] for item in done] == ["completed", "incomplete"]
    assert events[-1]["response"]["output"] == done


def test_a_responses_logprobs_are_those_of_its_text(ask):
    body = with_tools(RESPONSES, f"~So.</think> So é <b> o. {CALL}~") | {"include": ["message.output_text.logprobs"]}
    (part,) = ask(RESPONSES, **body)["output"][1]["content"]
    assert bytes(byte for entry in part["logprobs"] for byte in entry["bytes"]).decode() == "So é <b> o."
    deltas = [one for one in ask(RESPONSES, **body, stream=True) if one["type"] == "response.output_text.delta"]
    streamed = [entry["token"] for delta in deltas for entry in delta["logprobs"]]
    assert streamed == [entry["token"] for entry in part["logprobs"]]


def test_a_failed_result_reaches_the_prompt(server):
    def count(**marks):
        result = {"type": "tool_result", "tool_use_id": "a", "content": "42", **marks}
        return post(server, f"{MESSAGES}/count_tokens", messages=says([result]))[1]["input_tokens"]

    assert count(is_error=True) == count(status="failed") == count(is_error=False) + len(FAILED) + 1

    def input_tokens(**marks):
        result = {"type": "function_call_output", "call_id": "a", "output": "42", **marks}
        return post(server, RESPONSES, input=[result], max_output_tokens=1)[1]["usage"]["input_tokens"]

    assert input_tokens(status="incomplete") == input_tokens(is_error=True) == input_tokens() + len(FAILED) + 1
    tokens = post(server, "/tokenize", messages=[{"role": "tool", "content": "42", "status": "error"}])[1]["tokens"]
    assert f"{FAILED}\n42" in post(server, "/detokenize", tokens=tokens)[1]["prompt"]


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ({"file_data": "data:application/pdf;base64,JVBE"}, "'a.txt' is not text"),
        ({"file_id": "file-1"}, "not in the request"),
        ({"file_data": f"data:text/plain;base64,{base64.b64encode('é'.encode('latin-1')).decode()}"}, "must be UTF-8"),
        ({"file_data": "data:text/plain;base64,no base64"}, "in base64"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_by_name(file, cause, refusal):
    assert cause in refusal(CHAT, messages=says([{"type": "file", "file": {"filename": "a.txt", **file}}]))
    assert cause in refusal(RESPONSES, input=says([{"type": "input_file", "filename": "a.txt", **file}]))


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_is_scored_once_for_all_its_choices(stream, server):
    def computed():
        return call(server, "/v1/stats", **{"x-api-key": KEY})[1]["computed_tokens"]

    body = {"prompt": ["x" * 600, "y" * 500], "echo": True, "logprobs": 1, "max_tokens": 0, "n": 4}
    before = computed()
    answer = post(server, COMPLETIONS, **body, stream=stream)[1]
    assert computed() - before < 2 * 1100
    scores = [[] for _ in range(8)]
    for chunk in map(json.loads, re.findall(r"^data: (\{.*)", answer, re.M)) if stream else [answer]:
        for choice in chunk["choices"]:
            scores[choice["index"]] += (choice["logprobs"] or {}).get("token_logprobs", [])
    assert scores == [scores[0]] * 4 + [scores[4]] * 4
    assert (len(scores[0]), len(scores[4])) == (600, 500)


@pytest.mark.parametrize(("prompts", "choices"), [(1, 24), (24, 1), (4, 6)])
def test_too_many_prompt_logprobs_are_refused(prompts, choices, refusal):
    body = {"prompt": ["z" * 2000] * prompts, "n": choices, "echo": True, "logprobs": 20}
    assert "at least 1008000 log-probabilities" in refusal(COMPLETIONS, **body)
