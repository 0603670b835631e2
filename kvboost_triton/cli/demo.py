"""`kvboost-triton demo`: a chat and shuffled documents, each answered by the engine and by plain transformers."""

from __future__ import annotations

import argparse
import itertools
import time
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvboost_triton import device as devices
from kvboost_triton.cli import chosen
from kvboost_triton.engine import KVBoost
from kvboost_triton.model import loading
from kvboost_triton.options import EngineOptions
from kvboost_triton.results import GenerationResult, Origin

NOTES = (
    "Opening hours. The library opens at nine in the morning from Monday to Saturday and closes at six in the "
    "evening. On Thursdays it stays open until nine. It is closed on Sundays and public holidays. The return box "
    "beside the main door can be used at any time of day or night, but large books and discs must be handed in at "
    "the desk, because the drop damages them. Staff begin to clear the upper floor fifteen minutes before closing, "
    "and the computers switch themselves off five minutes after that, so work should be saved in good time.",
    "Borrowing. A member may borrow up to twelve books at a time. A loan lasts three weeks and can be renewed twice, "
    "unless another member has reserved the book. Films and music are lent for one week. Reference works, maps and "
    "the local history collection never leave the building. A reminder is sent by email two days before a loan "
    "ends. Children's cards are never charged for late returns. A lost book is replaced at the member's cost, and "
    "the money is paid back if the book turns up within six months.",
    "Rooms. There are four study rooms on the second floor, each with a table, six chairs and a screen. A room can "
    "be booked at the desk for two hours a day, free of charge. The hall on the ground floor seats eighty people and "
    "is let to clubs in the evenings. Food is allowed only in the garden and the entrance; drinks with a lid are "
    "allowed everywhere but the archive. The quiet room at the back has no telephones, no talking and no keyboards, "
    "and is the warmest place in the building in winter.",
    "Printing. The printer stands beside the stairs. A page costs ten cents in black and white and forty cents in "
    "colour. Scanning is free. Members pay with their card, which can be topped up at the machine in the entrance, "
    "and visitors pay at the desk. Files can be sent from any of the library's computers or brought on a memory "
    "stick. Jobs that are not collected are deleted at closing time. For posters and other large sheets, the staff "
    "will point you to the copy shop across the square.",
)
QUESTIONS = (
    "How many books may a member borrow at a time?",
    "Where is the printer?",
    "How many people does the hall seat?",
    "How many study rooms are there?",
)
ANSWER_TOKENS = 40
STYLES = {
    Origin.PREFIX: ("exact", "green"),
    Origin.MOVED: ("moved", "blue"),
    Origin.REPAIRED: ("repaired", "black on yellow"),
    Origin.NEW: ("new", "bold magenta"),
}
_COLUMNS = "prompt", "reused", "first token", "plain HF", "speed-up", "same answer"


class _FirstToken:
    """A streamer for transformers' generate(), which hands it the prompt and then each token."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        self.milliseconds = 1000 * (self.times[2] - self.times[0])


def _plain(model: Any, tokenizer: Any, messages: list[dict[str, str]]) -> tuple[list[int], float]:
    clock = _FirstToken()
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(model.device)
    output = model.generate(**inputs, max_new_tokens=ANSWER_TOKENS, do_sample=False, streamer=clock)
    return output[0, inputs["input_ids"].shape[1] :].tolist(), clock.milliseconds


def _ask(
    engine: KVBoost, model: Any, messages: list[dict[str, str]], question: str, console: Console
) -> tuple[GenerationResult, list[str]]:
    """Prints the answer, and returns it with its row of the table."""
    result = engine.generate(messages, ANSWER_TOKENS)
    plain_tokens, plain_ms = _plain(model, engine.tokenizer, messages)
    text = Text.assemble((f"> {question}\n", "bold"), result.output_text.strip(), "\n")
    if plain_tokens != result.output_token_ids:
        text.append(f"(plain HF: {engine.tokenizer.decode(plain_tokens, skip_special_tokens=True).strip()})\n", "dim")
    console.print(text)
    return result, [
        str(result.prompt_tokens),
        f"{result.kv_reuse_ratio:.0%}",
        f"{result.ttft_ms:.0f} ms",
        f"{plain_ms:.0f} ms",
        f"{plain_ms / result.ttft_ms:.1f}x",
        "yes" if result.output_token_ids == plain_tokens else "no",
    ]


def _chat(engine: KVBoost, model: Any, console: Console) -> None:
    console.print("A chat over four notes. A small model gets some answers wrong, with or without the cache.\n")
    table = Table("turn", *_COLUMNS)
    messages = [{"role": "system", "content": "Answer briefly from these notes.\n\n" + "\n\n".join(NOTES)}]
    for turn, question in enumerate(QUESTIONS, 1):
        messages.append({"role": "user", "content": question})
        result, figures = _ask(engine, model, messages, question, console)
        table.add_row(str(turn), *figures)
        messages.append({"role": "assistant", "content": result.output_text})
    console.print(table)


def _coloured(engine: KVBoost, messages: list[dict[str, str]], result: GenerationResult) -> Text:
    tokens = engine.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    text = Text("The last prompt. ")
    for origin, (name, style) in STYLES.items():
        text.append(f"{name}: {(result._origins == origin).sum()}", style).append("  ")
    text.append("\n\n")
    for origin, run in itertools.groupby(zip(result._origins, tokens, strict=True), key=lambda pair: pair[0]):
        text.append(engine.tokenizer.decode([token for _, token in run]), STYLES[origin][1])
    return text


def _shuffled(engine: KVBoost, model: Any, console: Console) -> None:
    console.print("\nThe same notes, read once each, and then in a new order for every question.")
    console.print("Moved text is approximate, so an answer can differ from plain transformers'.\n")
    engine.reset_cache()
    for note in NOTES:
        engine.warm(note)
    table = Table("order", *_COLUMNS)
    for question, order in zip(QUESTIONS, ("3142", "4213", "2431", "1324"), strict=True):
        notes = [NOTES[int(number) - 1] for number in order]
        messages = [{"role": "user", "content": "\n\n".join(["Answer briefly from these notes.", *notes, question])}]
        result, figures = _ask(engine, model, messages, question, console)
        table.add_row(order, *figures)
    console.print(_coloured(engine, messages, result))
    console.print(table)


def run(arguments: argparse.Namespace) -> int:
    options, console = chosen(arguments, EngineOptions), Console(highlight=False)
    model, tokenizer = loading.load(arguments.model, EngineOptions.parse(options), {})
    if model.device.type == "meta":
        raise ValueError("the demo runs beside plain transformers, so it needs an unquantised model; try `generate`")
    model.to(devices.resolve(arguments.device))
    with KVBoost(model, tokenizer, **options) as engine:
        console.print(
            f"{arguments.model} on {devices.describe(engine.device)}, backend {engine.backend}\n", markup=False
        )
        hello = [{"role": "user", "content": "Hello"}]  # neither side should pay for its first call
        engine.generate(hello, 2, mode="baseline")
        _plain(model, tokenizer, hello)
        _chat(engine, model, console)
        _shuffled(engine, model, console)
    return 0
