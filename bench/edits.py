"""Prompts that differ by an edit from one that is cached: an agent's turns, and changed or removed text."""

from __future__ import annotations

import random

from bench.cases import WORDS, Case, Fact, Group, chat, document, facts, filler

TURNS = 10
_ROLE = "You are an assistant with a search tool. Answer from its results, in one short sentence. Background follows."
_THINKING = "(Checking.)"  # short, since a small model copies it before it answers
_ORDERS = (
    "Answer the question from the documents, in one short sentence.",
    "You are a cheerful guide. Begin every answer with a greeting.",
    "Reply with as few words as you can, and nothing more.",
    "Quote the sentence of the documents that answers the question.",
    "You are a careful clerk. Name the report that your answer comes from.",
)


def _message(role: str, *lines: str) -> dict[str, str]:
    return {"role": role, "content": "\n".join(filter(None, lines))}


def _result(rng: random.Random, fact: Fact, prose: bool, sentences: int) -> str:
    return f"Search result: {document(rng, fact.place, fact.statement, sentences, prose)}"


def header(rng: random.Random) -> str:
    clock = f"{rng.randrange(24):02}:{rng.randrange(60):02}:{rng.randrange(60):02}"
    return f"Time: {clock}. Request {rng.getrandbits(32):08x}."


def changing_header(rng: random.Random, prose: bool = False, background: str = "") -> Group:
    """Make an agent's loop under a clock and a nonce. Every other question is about an earlier result."""
    background = background or " ".join(filler(rng, 20, prose))
    history: list[dict[str, str]] = []
    cases = []
    for turn, fact in enumerate(known := facts(rng, TURNS)):
        asked = rng.choice(known[:turn]) if turn % 2 else fact
        history.append(_message("user", _result(rng, fact, prose, 1), asked.question))
        cases.append(Case([_message("system", header(rng), _ROLE, background), *history], asked.answer))
        history.append(_message("assistant", asked.statement))
    return Group([cases[0].prompt], cases[1:], is_loop=True)


def dropped_history(rng: random.Random, prose: bool = False) -> Group:
    """Make an agent's loop that keeps only its last three results, and only its last answer's thinking."""
    known = facts(rng, TURNS)
    cases = []
    results = [_result(rng, fact, prose, 8) for fact in known]
    asked = [rng.choice(known[max(0, turn - 2) : turn + 1]) for turn in range(TURNS)]
    for turn in range(TURNS):
        prompt = [_message("system", _ROLE)]
        for past in range(turn + 1):
            prompt.append(_message("user", results[past] if past > turn - 3 else "[cleared]", asked[past].question))
            prompt.append(_message("assistant", _THINKING if past == turn - 1 else "", asked[past].statement))
        cases.append(Case(prompt[:-1], asked[turn].answer))
    return Group([cases[0].prompt], cases[1:], is_loop=True)


def edited_field(rng: random.Random, prose: bool = False) -> Group:
    """Edit the field atop a file that names the van on duty. A rule far below makes the answer depend on it."""
    vans = rng.sample(WORDS, 5)
    old, *others = vans
    numbers = dict(zip(vans, map(str, rng.sample(range(1000, 9999), 5)), strict=True))
    rules = [f"If {van} is on duty, call {numbers[van]}." for van in rng.sample(vans, 5)]
    body = " ".join([*filler(rng, 12, prose), "Only the van on duty takes calls.", *rules, *filler(rng, 12, prose)])

    def asked(van: str) -> list[dict[str, str]]:
        return chat(f"The van on duty today is {van}.", body, "Question: Which number should I call today?")

    return Group([asked(old)], [Case(asked(van), numbers[van], numbers[old]) for van in others])


def changed_instruction(rng: random.Random, prose: bool = False) -> Group:
    known = facts(rng, 4)
    old, *orders = rng.sample(_ORDERS, 5)
    documents = [document(rng, fact.place, fact.statement, 7, prose) for fact in known]
    cases = [
        Case(chat(*documents, f"Question: {fact.question}", system=order), fact.answer)
        for fact, order in zip(known, orders, strict=True)
    ]
    return Group([chat(*documents, "Question: What is this about?", system=old)], cases)


def removed_value(rng: random.Random, prose: bool = False) -> Group:
    """Cut a statement out, and then ask for it. Any answer without its value is right."""
    known = facts(rng, 4)
    text = "\n\n".join(document(rng, fact.place, fact.statement, 7, prose) for fact in known)
    cases = [
        Case(chat(text.replace(f" {fact.statement}", ""), f"Question: {fact.question}"), "", fact.answer)
        for fact in known
    ]
    return Group([chat(text, "Question: What is this about?")], cases)
