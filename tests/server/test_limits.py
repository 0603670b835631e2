"""Queues, time, size, keys, clients that leave, and the end."""

import contextlib
import json
import signal
import socket
import sys

import openai
import pytest

from kvboost_triton import KVBoost
from kvboost_triton.cli import main
from tests.support import tiny
from tests.support.adapters import adapt
from tests.support.clients import call, client_of, connect, idle, send, until

ENDLESS = {"prompt": "go on", "max_tokens": 50_000}


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_and_clients_that_leave(stream, server):
    before = until(server, idle)
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            send(stack.enter_context(connect(server)), "/v1/completions", {**ENDLESS, "n": 2, "stream": stream})
        until(server, lambda stats: stats["requests_in_flight"] == 6 and stats["active_blocks"] > 8)
        status, answer, headers = call(server, "/v1/completions", {"prompt": "a"})
        assert (status, answer["error"]["code"], headers["retry-after"]) == (503, "queue_full", "1")
    assert until(server, idle)["computed_tokens"] - before["computed_tokens"] < 20_000
    assert call(server, "/v1/completions", {"prompt": "a"})[0] == 200


def test_others_are_served_during_a_long_prefill(server):
    before = until(server, idle)
    with connect(server) as long, client_of(server) as client:
        send(long, "/v1/completions", {"prompt": "x" * 59_000})
        until(server, lambda stats: stats["computed_tokens"] > before["computed_tokens"])
        assert call(server, "/health")[0] == 200
        assert len(list(client.completions.create(model="tiny", prompt="short", temperature=0, stream=True))) > 5
        assert call(server, "/v1/stats")[1]["computed_tokens"] - before["computed_tokens"] < 59_000
    until(server, idle)


def test_an_oversized_body_is_refused_before_it_has_come(server):
    assert call(server, "/v1/completions", b" " * 9_000_000)[0] == 413
    for header, sent in (
        (("content-length", "900000000"), b""),
        (("transfer-encoding", "chunked"), b"FFFFFF\r\n" + b"a" * 200_001),
    ):
        with connect(server) as connection:
            connection.putrequest("POST", "/v1/completions")
            connection.putheader(*header)
            connection.endheaders(sent)
            response = connection.getresponse()
            assert (response.status, json.load(response)["error"]["code"]) == (413, "body_too_large")


def test_keys_namespaces_and_the_time_limit(checkpoint, tmp_path, serving):
    (tmp_path / "handbook.txt").write_text("h" * 50 + "\n", "utf-8-sig")
    flags = (
        "--model",
        checkpoint,
        "--model-name",
        "tiny",
        "--api-key",
        "one",
        "--admin-key",
        "root",
        "--request-timeout",
        3,
        "--warm",
        "w" * 40,
        "--warm",
        tmp_path / "handbook.txt",
    )
    with serving(*flags, KVBOOST_API_KEYS="two,\nthree\n", OMP_NUM_THREADS="1") as server:

        def cached(key, prompt):
            with client_of(server, key) as client:
                return client.completions.create(model="tiny", prompt=prompt).usage.prompt_tokens_details.cached_tokens

        assert [cached(key, "a secret") for key in ("one", "two", "one", "three")] == [0, 0, 7, 0]
        assert [cached(key, "w" * 41) for key in ("one", "three")] == [40, 40]
        assert cached("two", "h" * 51) == 50
        with pytest.raises(openai.AuthenticationError):
            cached("four", "a secret")
        assert [call(server, path)[0] for path in ("/v1/stats", "/metrics", "/v1/models", "/health")] == [401] * 3 + [
            200
        ]
        assert call(server, "/v1/completions", ENDLESS, authorization="Bearer one")[0] == 504
        with client_of(server, "two") as client, pytest.raises(openai.APIError, match="limit of 3 seconds"):
            list(client.completions.create(model="tiny", **ENDLESS, stream=True))
        until(server, idle, authorization="Bearer root")
        assert "secret" not in server.log.read_text()


@pytest.mark.usefixtures("sure_hits")
def test_sigterm_drains_and_flushes(checkpoint, tmp_path, serving):
    prompt = tiny.tokens(300)
    with serving("--model", checkpoint, "--disk-cache-dir", tmp_path, OMP_NUM_THREADS="1") as server:
        with connect(server) as connection:
            send(connection, "/v1/completions", {"prompt": prompt, "max_tokens": 600, "stream": True})
            response = connection.getresponse()
            server.process.send_signal(signal.SIGTERM)
            assert response.read().endswith(b'"finish_reason":"length"}]}\n\ndata: [DONE]\n\n')
        assert server.process.wait(60) == 0
    with KVBoost.from_pretrained(checkpoint, disk_cache_dir=tmp_path) as engine:
        assert engine.generate(prompt, 1).cached_tokens == 299
        assert engine.cache_stats()["disk_chunks"] == 8


def test_health_fails_once_the_engine_has_died(checkpoint, serving):
    program = (
        "import sys; from kvboost_triton.cli import main; from kvboost_triton.reuse.manager import CacheManager;"
        "CacheManager.grow = None; main(['serve', *sys.argv[1:]])"
    )
    with serving("--model", checkpoint, command=[sys.executable, "-c", program]) as server:
        assert call(server, "/health")[0] == 200
        assert [call(server, "/v1/completions", {"prompt": "a"})[0] for _ in range(2)] == [503, 503]
        assert [call(server, path)[0] for path in ("/health", "/v1/stats")] == [503, 503]


def test_what_is_said_before_the_model_loads(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *args: None)

    def said(*flags):
        assert main(["serve", "--model", str(tmp_path), "--port", "0", *map(str, flags)]) == 1
        return capsys.readouterr().err

    assert "open to the network, and there is no key" in said("--host", "0.0.0.0")  # it is bound, and never listens
    assert "open to the network" not in said("--host", "0.0.0.0", "--api-key", "k")
    assert "key is empty" in said("--api-key", "")
    assert "--request-timeout must be" in said("--request-timeout", 0)
    assert "kv_cache_bits must be" in said("--kv-cache-bits", 3)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen on 127.0.0.1" in said("--port", taken.getsockname()[1])


def test_the_model_field_chooses_among_adapters(checkpoint, long_llama, tmp_path, serving):
    models = {"tiny": long_llama, "one": adapt(long_llama, tmp_path)}
    flags = "--model", checkpoint, "--model-name", "tiny", "--adapter", f"one={tmp_path}", "--warm", "w" * 40
    with serving(*flags, OMP_NUM_THREADS="1") as server, client_of(server) as client:
        assert [model.id for model in client.models.list()] == list(models)
        for name, model in models.items():
            answer = client.completions.create(model=name, prompt="w" * 41, temperature=0)
            expected = tiny.hf_generate(model, tiny.TOKENIZER.encode("w" * 41), 16)
            assert answer.choices[0].text == tiny.TOKENIZER.decode(expected, skip_special_tokens=True)
            assert (answer.model, answer.usage.prompt_tokens_details.cached_tokens) == (name, 40)
