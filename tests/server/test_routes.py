"""One answer on each API's route, with the app in this process. The other files test a real server in depth."""

import pytest
from fastapi.testclient import TestClient

from kvboost_triton.server.app import create_app
from kvboost_triton.server.service import Service, Settings
from tests.support import tiny

CHAT = [{"role": "user", "content": "Name three rivers."}]
NEW_TOKENS = 5
# Each route's own fields, and where its answer has the text.
ROUTES = {
    "/v1/chat/completions": (
        {"messages": CHAT, "max_tokens": NEW_TOKENS},
        lambda answer: answer["choices"][0]["message"]["content"],
    ),
    "/v1/messages": ({"messages": CHAT, "max_tokens": NEW_TOKENS}, lambda answer: answer["content"][0]["text"]),
    "/v1/responses": (
        {"input": CHAT, "max_output_tokens": NEW_TOKENS},
        lambda answer: answer["output"][0]["content"][0]["text"],
    ),
}


@pytest.fixture
def client(engine):
    settings = Settings(name="tiny", keys=["sesame"], capacity=4, timeout=60, max_body_bytes=10_000)
    with TestClient(create_app(Service(engine, settings)), headers={"authorization": "Bearer sesame"}) as made:
        yield made


@pytest.mark.parametrize("path", ROUTES)
def test_a_route_answers_as_transformers_does_and_caches_its_prompt(path, client, llama):
    fields, text_of = ROUTES[path]
    prompt = tiny.TOKENIZER.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    expected = tiny.TOKENIZER.decode(tiny.hf_generate(llama, prompt, NEW_TOKENS), skip_special_tokens=True)
    body = {"model": "tiny", "temperature": 0, **fields}
    assert text_of(client.post(path, json=body).json()) == expected

    streamed = client.post(path, json=body | {"stream": True})
    assert streamed.headers["content-type"].startswith("text/event-stream")
    assert client.get("/v1/stats").json()["cached_tokens"] == len(prompt) - 1


@pytest.mark.parametrize("path", ROUTES)
def test_a_route_refuses_a_wrong_key_and_an_empty_body(path, client):
    assert client.post(path, json={}, headers={"authorization": "Bearer other"}).status_code == 401
    assert client.post(path, json={}).status_code == 400
