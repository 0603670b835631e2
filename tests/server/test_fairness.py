"""One API key's requests leave room for another's."""

import contextlib

import pytest

from bench.schemas import heavy_schemas
from tests.support import tiny
from tests.support.clients import call, connect, idle, send, until

GREEDY, MODEST, ADMIN = ({"x-api-key": key} for key in ("greedy", "modest", "admin"))
SHORT = {"prompt": "a", "max_tokens": 2}
LOOKAHEAD = {"type": "object", "properties": {"a": {"type": "string", "pattern": "^(?!b)", "maxLength": 2}}}


@pytest.fixture(scope="module")
def server(tmp_path_factory, serving):
    folder = tiny.saved(tiny.model("llama", max_position_embeddings=60_000), tmp_path_factory.mktemp("fair"))
    keys = "--api-key", "greedy", "--api-key", "modest", "--admin-key", "admin"
    with serving(folder, *keys, "--max-batch-size", 4, "--max-queue-size", 20, OMP_NUM_THREADS="1") as running:
        yield running
        assert "Traceback" not in running.log.read_text()


def test_a_key_that_fills_the_queue_and_the_batch_holds_up_no_other(server):
    with connect(server) as connection:
        send(connection, "/v1/completions", {"prompt": "a", "n": 24, "max_tokens": 50_000}, **GREEDY)
        until(server, lambda stats: stats["requests_in_flight"] == 24 and stats["prompt_tokens"] >= 4, **ADMIN)
        assert call(server, "/v1/completions", SHORT, **GREEDY)[0] == 503
        assert call(server, "/v1/completions", SHORT | {"n": 12}, **MODEST)[0] == 200
        assert call(server, "/v1/completions", SHORT | {"n": 13}, **MODEST)[0] == 503
        assert call(server, "/v1/stats", **GREEDY)[1]["requests_in_flight"] == 24
    until(server, idle, **ADMIN)


def test_schemas_that_compile_hold_up_no_other_key_and_end_with_their_clients(server):
    def constrained(schema):
        return SHORT | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}

    heavy = heavy_schemas(1)["pattern properties"]
    with contextlib.ExitStack() as stack:
        for number in range(20):
            body = constrained(heavy) | {"cache_salt": str(number)}
            send(stack.enter_context(connect(server)), "/v1/completions", body, **GREEDY)
        until(server, lambda stats: stats["requests_in_flight"] >= 15, **GREEDY)
        assert call(server, "/v1/completions", constrained({"type": "boolean"}), **MODEST)[0] == 200
        assert call(server, "/v1/completions", SHORT, **GREEDY)[0] == 200
        assert call(server, "/v1/stats", **GREEDY)[1]["requests_in_flight"] > 0
    until(server, idle, **ADMIN)
    assert call(server, "/v1/completions", constrained({"type": "boolean"}), **GREEDY)[0] == 200


@pytest.mark.parametrize("route", ["completions", "chat/completions", "responses"])
@pytest.mark.parametrize(("strict", "status"), [(False, 200), (True, 400), (None, 400)])
def test_a_format_that_is_not_strict_loses_what_cannot_be_enforced(route, strict, status, server):
    inner = {"name": "f", "schema": LOOKAHEAD, "strict": strict}
    wanted = {"max_tokens": 2, "response_format": {"type": "json_schema", "json_schema": inner}}
    body = {
        "completions": wanted | {"prompt": "a"},
        "chat/completions": wanted | {"messages": [{"role": "user", "content": "a"}]},
        "responses": {"input": "a", "max_output_tokens": 2, "text": {"format": {"type": "json_schema", **inner}}},
    }[route]
    found, answer, _ = call(server, f"/v1/{route}", body, **MODEST)
    assert found == status
    assert ("/properties/a" if status == 400 else "'{") in str(answer)
