"""A stream that has nothing to send sends pings. The server stands still at one stage until the test has read some."""

import copy
import json
import sys

import pytest

from kvboost_triton.server import streaming
from tests.support import tiny
from tests.support.clients import call, client_of, connect, send
from tests.support.scripted_server import SCRIPTED, TEMPLATE, says

anthropic = pytest.importorskip("anthropic")
# It waits while a file exists that has the name of the stage: "submit", or the number of tokens that it has written.
STOPPABLE = """
import os, time
from kvboost_triton.runtime.inputs import InputProcessor
from kvboost_triton.server import streaming
streaming.PING_SECONDS = 0.01
def wait(stage):
    while os.path.exists(f"{os.environ['STAGES']}/{stage}"):
        time.sleep(0.005)
request = InputProcessor.make_request
def stoppable(engine, prompt, options, *rest, **named):
    wait("submit")
    written = []
    def step(ids, scores):
        wait(len(written))
        written.append(None)
        return scores
    processors = [step, *filter(None, [options["logits_processor"]])]
    return request(engine, prompt, {**options, "logits_processor": processors}, *rest, **named)
InputProcessor.make_request = stoppable
"""
CALL = '~</think><tool_call>{"name": "book", "arguments": {}}</tool_call>~'
BODIES = {
    "/v1/completions": {"prompt": "Go", "max_tokens": 30, "ignore_eos": True},
    "/v1/chat/completions": {"messages": says(CALL), "tools": [{"type": "function", "function": {"name": "book"}}]},
    "/v1/responses": {"input": CALL, "tools": [{"type": "function", "name": "book"}]},
    "/v1/messages": {"messages": says(CALL), "tools": [{"name": "book", "input_schema": {}}], "max_tokens": 99},
}


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    return tmp_path_factory.mktemp("stages")


@pytest.fixture(scope="module")
def server(stages, tmp_path_factory, serving):
    folder = tmp_path_factory.mktemp("stoppable")
    tokenizer = copy.deepcopy(tiny.TOKENIZER)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    tiny.model("llama", eos_token_id=257).save_pretrained(folder)
    command = [sys.executable, "-c", STOPPABLE + SCRIPTED]
    with serving(folder, "--model-name", "tiny", command=command, STAGES=str(stages), OMP_NUM_THREADS="1") as running:
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.fixture
def stop_at(stages):
    """Stops the server at a stage, and returns a function that lets it go on."""

    def stop(stage):
        (stages / stage).touch()
        return (stages / stage).unlink

    yield stop
    for file in stages.iterdir():
        file.unlink()


@pytest.mark.parametrize("stage", ["submit", "0", "25"], ids=["compiling", "before a token", "inside a call"])
@pytest.mark.parametrize("path", BODIES)
def test_pings_come_while_the_server_stands_still(path, stage, server, stop_at):
    ping = b'data: {"type":"ping"}\n' if path == "/v1/messages" else b": ping\n"
    go_on = stop_at(stage)
    with connect(server) as connection:
        send(connection, path, BODIES[path] | {"stream": True})
        response = connection.getresponse()
        for _ in range(20):
            assert ping in response
        go_on()
        rest = response.read()
    assert b'"exact":true' in rest or stage == "25"
    assert "x-kvboost-exact" not in response.headers or stage == "25"
    assert (b'"length"' if path == "/v1/completions" else b'"name":"book"') in rest
    assert rest.split(b"\n\n")[-2].startswith((b"data: [DONE]", b"event: message_stop", b"event: response.completed"))


def test_the_official_clients_take_a_stream_that_begins_with_pings(server, stop_at):
    with client_of(server) as client, anthropic.Anthropic(base_url=server.url, api_key="none", timeout=60) as claude:
        go_on = stop_at("0")
        with client.chat.completions.stream(model="tiny", **BODIES["/v1/chat/completions"]) as stream:
            go_on()
            assert stream.get_final_completion().choices[0].message.tool_calls[0].function.name == "book"
        go_on = stop_at("0")
        with client.responses.stream(model="tiny", **BODIES["/v1/responses"]) as stream:
            go_on()
            assert stream.get_final_response().output[-1].name == "book"
        claude.messages.create(model="tiny", **BODIES["/v1/messages"])
        go_on = stop_at("0")
        with claude.messages.stream(model="tiny", **BODIES["/v1/messages"]) as stream:
            go_on()
            usage = next(stream).message.usage
            assert (usage.input_tokens, usage.cache_read_input_tokens > 50) == (1, True)
            assert stream.get_final_message().content[-1].name == "book"


def test_a_late_error_ends_the_stream_and_a_whole_answer_has_no_pings(server, stop_at):
    go_on = stop_at("submit")
    with connect(server) as connection:
        send(connection, "/v1/completions", {"prompt": "a" * 3000, "stream": True})
        response = connection.getresponse()
        go_on()
        last = response.read().split(b"\n\n")[-2]
    assert json.loads(last.removeprefix(b"data: "))["error"]["code"] == "context_length_exceeded"
    status, answer, _ = call(server, "/v1/completions", BODIES["/v1/completions"] | {"max_tokens": 200})
    assert (status, answer["usage"]["completion_tokens"]) == (200, 200)


def test_a_ping_is_due_well_within_five_seconds():
    assert streaming.PING_SECONDS <= 4.5
