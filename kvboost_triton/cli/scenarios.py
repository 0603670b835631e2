"""Defines six kinds of traffic that repeat text. The demo shows them, and the benchmarks time them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

Messages = list[dict[str, str]]


class Scenario(NamedTuple):
    about: str
    prompts: list[Messages]  # in order. The last line of each is its question
    answers: tuple[str, ...]  # for each prompt, a pattern that a right answer holds
    documents: tuple[str, ...] = ()  # known ahead of time, and so warmed
    allows_non_prefix_reuse: bool = (
        False  # whether known text comes back away from the prefix, where only approximate reuse helps
    )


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
BRIEF = "Answer briefly from these notes."
TURNS = (
    ("How many books may a member borrow at a time?", "A member may borrow up to twelve books at a time."),
    ("Where is the printer?", "The printer stands beside the stairs."),
    ("How many people does the hall seat?", "The hall on the ground floor seats eighty people."),
    ("How many study rooms are there?", "There are four study rooms, on the second floor."),
    ("How long does a loan last?", "A loan lasts three weeks and can be renewed twice."),
    ("What does a colour page cost?", "A page in colour costs forty cents."),
    ("When does the library close on Thursdays?", "On Thursdays it stays open until nine."),
    ("Is scanning free?", "Yes, scanning is free."),
)
ANSWERS = "twelve|12", "stairs", "eighty|80", "four|4", "three weeks|3 weeks", "forty|40", "nine|9", "yes|is free"
CODE = """from dataclasses import dataclass, field
from datetime import date, timedelta

LOAN_DAYS = 21
MAX_LOANS = 12
MAX_RENEWALS = 2
FINE_CENTS_A_DAY = 15


@dataclass
class Loan:
    title: str
    due: date
    renewals: int = 0


@dataclass
class Member:
    number: int
    is_child: bool = False
    loans: list[Loan] = field(default_factory=list)


def borrow(member, title, today):
    if len(member.loans) >= MAX_LOANS:
        raise ValueError("this card is full")
    loan = Loan(title, today + timedelta(days=LOAN_DAYS))
    member.loans.append(loan)
    return loan


def renew(loan, reserved_titles):
    if loan.title in reserved_titles:
        raise ValueError("another member has reserved this book")
    if loan.renewals == MAX_RENEWALS:
        raise ValueError("this loan cannot be renewed again")
    loan.renewals += 1
    loan.due += timedelta(days=LOAN_DAYS)


def fine(member, loan, today):
    if member.is_child:
        return 0
    return FINE_CENTS_A_DAY * max(0, (today - loan.due).days)


def give_back(member, title, today):
    loan = next(loan for loan in member.loans if loan.title == title)
    member.loans.remove(loan)
    return fine(member, loan, today)


def reminders(members, today):
    for member in members:
        for loan in member.loans:
            if loan.due - today == timedelta(days=2):
                yield member.number, loan.title
"""
CODE_QUESTIONS = (
    "What is the value of MAX_LOANS?",
    "What does fine return for a child?",
    "When does renew raise an error?",
    "What does reminders yield?",
    "Which function removes a loan?",
    "How many days does a loan last?",
)
EXAMPLES = {
    "Can I keep this novel for another three weeks?": "borrowing",
    "The machine took my money and no pages came out.": "printing",
    "Are you open on the first of May?": "hours",
    "We need a table for five on Friday afternoon.": "rooms",
    "I think I left one of your books on the train.": "borrowing",
    "How late can I stay tonight?": "hours",
    "Could our chess club rent the hall once a month?": "rooms",
    "I would like two copies of this form in colour.": "printing",
    "My daughter returned her comics a week late.": "borrowing",
    "Is there somewhere silent to revise?": "rooms",
    "What time do the doors open on Saturday?": "hours",
    "Can I scan my passport here?": "printing",
    "How many films can I take home?": "borrowing",
    "Does the study room have a screen?": "rooms",
    "My file is on a memory stick and I need it on paper.": "printing",
    "Will you be closed over the holidays?": "hours",
}
UNLABELLED = (
    "Do you shut for lunch?",
    "I want to reserve the new cookery book.",
    "How much is one sheet in black and white?",
    "May we eat in the meeting room?",
    "Is Sunday morning possible?",
    "My loan ends tomorrow and I am ill.",
)


def _ask(system: str, question: str) -> Messages:
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


def _chat() -> Scenario:
    messages = [{"role": "system", "content": "\n\n".join([BRIEF, *NOTES])}]
    prompts = []
    for question, answer in TURNS:
        prompts.append([*messages, {"role": "user", "content": question}])
        messages = [*prompts[-1], {"role": "assistant", "content": answer}]
    return Scenario("A chat of eight turns over four notes. The earlier answers are scripted.", prompts, ANSWERS)


def _code() -> Scenario:
    files = [CODE] * 3 + [f"# Loans and fines.\n{CODE}"] * 3
    prompts = [
        _ask("Answer briefly about this file.", f"{file}\n{question}")
        for file, question in zip(files, CODE_QUESTIONS, strict=True)
    ]
    answers = "12", r"\b0\b|zero", "reserved|renewed again|MAX_RENEWALS", "title", "give_back", "21"
    about = "Questions on one source file, which gains a line at its top after the third."
    return Scenario(about, prompts, answers, allows_non_prefix_reuse=True)


def _rag() -> Scenario:
    prompts = [
        [{"role": "user", "content": "\n\n".join([BRIEF, *(NOTES[int(number)] for number in order), question])}]
        for order, (question, _) in zip(("2031", "3102", "1320", "0213", "2301", "3012"), TURNS, strict=False)
    ]
    about = "Four notes, read once each, and then in a new order for every question."
    return Scenario(about, prompts, ANSWERS[:6], NOTES, allows_non_prefix_reuse=True)


def _few_shot() -> Scenario:
    shots = [{"role": "system", "content": "Name the topic of each message: hours, borrowing, rooms or printing."}]
    for message, topic in EXAMPLES.items():
        shots += [{"role": "user", "content": message}, {"role": "assistant", "content": topic}]
    prompts = [[*shots, {"role": "user", "content": message}] for message in UNLABELLED]
    answers = "hours", "borrowing", "printing", "rooms", "hours", "borrowing"
    return Scenario("Sixteen worked examples, and then a new case.", prompts, answers)


def _system_prompt() -> Scenario:
    role = "You work at the desk of a small town library. Be polite and brief, and say so if you do not know."
    questions = [TURNS[number][0] for number in (0, 4, 6)] + ["Are you open on Sundays?", *UNLABELLED[:2]]
    prompts = [_ask("\n\n".join([role, *NOTES[:2]]), question) for question in questions]
    answers = *(ANSWERS[number] for number in (0, 4, 6)), r"\bno\b|not open|closed", r"\bno\b|\bnot\b", "reserv"
    return Scenario("Separate short questions under one system prompt of about 250 tokens.", prompts, answers)


def _agent() -> Scenario:
    history = Messages()
    prompts = []
    for turn, (question, answer) in enumerate(TURNS[:6]):
        header = f"Time: 14:{7 * turn + 3:02}:{(23 * turn + 11) % 60:02}. Request {7919 * (turn + 5) ** 3 % 65536:04x}."
        history.append({"role": "user", "content": question})
        prompts.append([{"role": "system", "content": "\n\n".join([header, BRIEF, *NOTES])}, *history])
        history.append({"role": "assistant", "content": answer})
    about = "An agent whose system prompt opens with the time and a request's number, so that no prefix repeats."
    return Scenario(about, prompts, ANSWERS[:6], allows_non_prefix_reuse=True)


SCENARIOS: dict[str, Callable[[], Scenario]] = {
    "chat": _chat,
    "code": _code,
    "rag": _rag,
    "few-shot": _few_shot,
    "system-prompt": _system_prompt,
    "agent": _agent,
}
