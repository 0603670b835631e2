import contextlib
import http.client
import json
import time

import openai


def client_of(server, key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, timeout=60)


def connect(server):
    return contextlib.closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60))


def send(connection, path, body=None, **headers):
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    connection.request("GET" if body is None else "POST", path, data, {"content-type": "application/json", **headers})


def call(server, path, body=None, **headers):
    """The status, the body, parsed if it is JSON, and the headers."""
    with connect(server) as connection:
        send(connection, path, body, **headers)
        response = connection.getresponse()
        text = response.read().decode()
    return response.status, json.loads(text) if "json" in response.headers["content-type"] else text, response.headers


def until(server, condition, **headers):
    """The server's statistics, once they meet a condition."""
    deadline = time.monotonic() + 60
    while not condition(stats := call(server, "/v1/stats", **headers)[1]):
        assert time.monotonic() < deadline, stats
        time.sleep(0.01)
    return stats


def idle(stats):
    return stats["requests_in_flight"] == stats["active_blocks"] == 0
