"""A server whose model says what its prompt asks for, as far as a grammar lets it."""

import contextlib
import copy
import json
import sys

import pydantic

from tests.support import tiny
from tests.support.clients import call

KEY = "sesame"
ORIGIN = "http://localhost:3000"
TEMPLATE = (
    "{# <tool_call> #}{{ tools | tojson if tools }}{% for one in messages %}[{{ one.role }}]{{ one.reasoning_content }}"
    "{{ one.content }}{{ one.tool_calls | tojson if one.tool_calls }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]<think>{{ '</think>' if enable_thinking is false }}{% endif %}"
)
# The script is what stands between the prompt's last two tildes. It takes the place of the model's logits.
SCRIPTED = """
import sys, torch
from kvboost_triton.cli import main
from kvboost_triton.runtime.inputs import InputProcessor
make = InputProcessor.make_request
def scripted(engine, prompt, options, *rest, **named):
    asked = str([one["content"] for one in prompt if isinstance(one, dict)]).split("~")
    script, lengths = [*engine.tokenizer.encode(asked[-2]), 257] if len(asked) > 2 else [], []
    def say(ids, scores):
        lengths.append(ids.shape[1])
        scores[0, script[min(lengths[-1] - lengths[0], len(script) - 1)]] += 1000
        return scores
    return make(engine, prompt, {**options, "logits_processor": say if script else None}, *rest, **named)
InputProcessor.make_request = scripted
main(["serve", *sys.argv[1:]])
"""


class Trip(pydantic.BaseModel, extra="forbid"):
    town: str = pydantic.Field(pattern="^(Oslo|Rome)$")


class Schedule(pydantic.BaseModel, extra="forbid"):
    trip: Trip


FUNCTION = {"name": "book", "parameters": Schedule.model_json_schema()}
BOOKED = {"trip": {"town": "Oslo"}}
CALL = f"<tool_call>{json.dumps({'name': 'book', 'arguments': BOOKED})}</tool_call>"
SCRIPT = f"~Not {CALL.replace('Oslo', 'Rome')}.</think>Sure.{CALL}~"
THOUGHT = SCRIPT[1:].partition("</think>")[0]


def says(text):
    return [{"role": "user", "content": text}]


def post(server, path, **body):
    return call(server, path, body, **{"x-api-key": KEY})[:2]


@contextlib.contextmanager
def running(serving, folder):
    """Save a tiny model in a folder, and serve it under `KEY`."""
    tokenizer = copy.deepcopy(tiny.TOKENIZER)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(folder)
    tiny.model("llama", eos_token_id=257).save_pretrained(folder)
    (folder / "other.jinja").write_text(TEMPLATE)
    flags = "--model", folder, "--model-name", "tiny", "--chat-template", folder / "other.jinja", "--api-key", KEY
    with serving(
        *flags,
        "--allowed-origins",
        ORIGIN,
        "--dtype",
        "float32",
        command=[sys.executable, "-c", SCRIPTED],
        OMP_NUM_THREADS="1",
    ) as server:
        yield server
        assert "Traceback" not in server.log.read_text()
