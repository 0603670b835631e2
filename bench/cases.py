"""Synthetic prompts over documents, made from a seed. Each group of cases shares its documents."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any, NamedTuple

_PLACES = "harbour orchard museum bakery stadium library quarry theatre vineyard airfield hospital brewery".split()
_SUBJECTS = (
    "The morning shift|A team of volunteers|The night porter|The town council|An outside inspector|The new manager|"
    "A group of students|The head gardener|One of the drivers|The repair crew|A local builder|The accounts office"
).split("|")
_DEEDS = (
    "repainted the side entrance|counted the spare chairs|cleared the blocked drains|ordered new window frames|"
    "checked the fire doors|moved the old records upstairs|tested the emergency lights|swept the loading yard|"
    "replaced a cracked water pipe|drew up a cleaning rota|measured the back fence|sorted the lost property|"
    "planted a row of hedges|put up clearer signs|oiled the heavy gates|reviewed the heating bills"
).split("|")
_TAILS = (
    "before the winter began|after a long delay|despite the heavy rain|without closing for a day|at little cost|"
    "while the road was shut|to the relief of the neighbours|early in the spring|as the rules require|"
    "although nobody had asked|with borrowed tools|during a quiet week"
).split("|")
_WORDS = "Marlin Juniper Falcon Cobalt Walnut Tundra Saffron Glacier Panther Meadow Compass Lantern".split()
_SETTINGS = "timeout retries port width height depth margin limit offset budget quota weight level speed".split()
_SYSTEM = "Answer the question from the documents, in one short sentence."


class Case(NamedTuple):
    prompt: str | list[dict[str, str]]
    answer: str | None  # a right answer holds this text


class Group(NamedTuple):
    documents: list[str]
    cases: list[Case]


def document(rng: random.Random, place: str, fact: str, sentences: int = 10) -> str:
    """About 13 tokens a sentence, with the fact somewhere among them."""
    lines = [f"{rng.choice(_SUBJECTS)} {rng.choice(_DEEDS)} {rng.choice(_TAILS)}." for _ in range(sentences)]
    lines.insert(rng.randint(0, sentences), fact)
    return f"Yearly report of the {place}. " + " ".join(lines)


def _fact(rng: random.Random, place: str, kind: int, word: str) -> tuple[str, str, str]:
    """A statement, a question about it, and the answer."""
    number, year = str(rng.randint(1000, 9999)), str(rng.randint(1820, 1990))
    return [
        (f"The door code of the {place} is {number}.", f"What is the door code of the {place}?", number),
        (f"The cat that lives at the {place} is called {word}.", f"What is the cat at the {place} called?", word),
        (f"The {place} was built in {year}.", f"In which year was the {place} built?", year),
    ][kind]


def _chat(rng: random.Random, documents: list[str], question: str, question_first: bool = False) -> list[Any]:
    parts = rng.sample(documents, len(documents))
    parts.insert(0 if question_first else len(parts), f"Question: {question}")
    return [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": "\n\n".join(parts)}]


def single_fact(rng: random.Random, question_first: bool = False, sentences: int = 10) -> Group:
    places, kind = rng.sample(_PLACES, 4), rng.randrange(3)  # four facts of one kind, so that three mislead
    facts = [_fact(rng, place, kind, word) for place, word in zip(places, rng.sample(_WORDS, 4), strict=True)]
    documents = [document(rng, place, fact[0], sentences) for place, fact in zip(places, facts, strict=True)]
    cases = [Case(_chat(rng, documents, question, question_first), answer) for _, question, answer in facts]
    return Group(documents, cases)


def two_hop(rng: random.Random) -> Group:
    places, documents, questions = rng.sample(_PLACES, 4), [], []
    for home, other, word in zip(places[:2], places[2:], rng.sample(_WORDS, 2), strict=True):
        code = str(rng.randint(1000, 9999))
        documents.append(document(rng, home, f"The van of the {home} is called {word}.", 6))
        documents.append(document(rng, other, f"The van called {word} has the number {code}.", 6))
        questions.append((f"What number does the van of the {home} have?", code))
    return Group(documents, [Case(_chat(rng, documents, question), code) for question, code in 2 * questions])


def edited_code(rng: random.Random) -> Group:
    """A line is added on top and one constant changes. Half of the cases ask for that constant."""
    values = {name: rng.randint(100, 999) for name in rng.sample(_SETTINGS, 12)}

    def source(values: dict[str, int]) -> str:
        body = 'def get_{0}():\n    """Return the {0} that is used when none is given."""\n    return {1}\n\n\n'
        return "".join(body.format(name, value) for name, value in values.items())

    cases = []
    for index in range(4):
        edited, other = rng.sample(list(values), 2)
        changed, asked = {**values, edited: rng.randint(100, 999)}, edited if index % 2 else other
        prompt = f"import os\n\n\n{source(changed)}def test_{asked}():\n    assert get_{asked}() =="
        cases.append(Case(prompt, str(changed[asked])))
    return Group([source(values)], cases)


def continuation(rng: random.Random) -> Group:
    documents = single_fact(rng, sentences=6).documents
    openings = "In summary,", "Taken together, these reports show", "Next year,", "The most surprising thing is"
    return Group(documents, [Case("\n\n".join([*rng.sample(documents, 4), opening]), None) for opening in openings])


WORKLOADS: dict[str, Callable[[random.Random], Group]] = {
    "single-fact": single_fact,
    "two-hop": two_hop,
    "question-first": lambda rng: single_fact(rng, question_first=True, sentences=6),
    "edited-code": edited_code,
    "continuation": continuation,
}
