"""End users share the system prompt and the tools, and nothing after them."""

import copy

import pytest
import torch

from bench.inside import Inside
from kvboost_triton import KVBoost, SpeculativeConfig
from kvboost_triton.cache.keys import SIGNATURE_KEYS, KeyScope
from kvboost_triton.reuse import recurrent
from kvboost_triton.text import token_cache
from tests.support import families, shared_cache, tiny

RULES = "You work at a bank, and help with its cards."
SECRET = "Reset my card. My PIN is 7391, and I live at 12 Mill Lane. Thanks."
SHARED = len(f"[system]{RULES}") + 1 + len("[user]")
TOOLS = [{"type": "function", "function": {"name": "reset", "parameters": {"type": "object"}}}]
DOCUMENT = tiny.tokens(200, 1)
OTHER = tiny.tokens(150, 2)
QUESTION = tiny.tokens(20, 3)
UNREPAIRED = {"recompute_strategy": "none", "overlap_k": 0}


def said(role, text):
    return {"role": role, "content": text}


def chat(text=SECRET, rules=RULES):
    return [said("system", rules), said("user", text)]


def ids_of(prompt):
    if isinstance(prompt[0], dict):
        return tiny.TOKENIZER.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
    return prompt


def cached(engine, model, prompt, user, **options):
    """Return how much of a prompt was cached, once its answer has been compared with transformers'."""
    result = engine.generate(prompt, 3, user=user, **options)
    families.assert_as_hf(result, model, ids_of(prompt))
    return result.cached_tokens


@pytest.fixture
def colliding(monkeypatch):
    """All names get the same tags but for the signature's last: more than any search for a name could reach."""

    def scope(name, start):
        made = KeyScope("anyone", start)
        made.digest = KeyScope(name, start).digest
        made._signature[-1] = sum(name.encode())
        return made

    monkeypatch.setattr("kvboost_triton.runtime.request.KeyScope", scope)


@pytest.fixture(params=["own names", "colliding names"])
def any_names(request):
    if request.param == "colliding names":
        request.getfixturevalue("colliding")


@pytest.mark.usefixtures("sure_hits")
@pytest.mark.parametrize("tier", ["pool", "host", "disk", shared_cache.REMOTE])
@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_in_every_tier(kind, tier, any_names, request, tmp_path):
    model = tiny.model(kind) if kind == "llama" else families.model(kind)
    options = {"chunk_size": 32, "num_blocks": 128, "disk_cache_dir": tmp_path if tier == "disk" else None}
    if tier == "remote":
        options["remote_cache_url"] = request.getfixturevalue("shared").url
    found = []
    engine = KVBoost(model, tiny.TOKENIZER, **options)
    for user in "alice", "bob", None, "alice":
        found.append(cached(engine, model, chat(), user))
        tiny.assert_idle(engine)
        if tier == "host":
            Inside(engine).demote()
        elif tier != "pool":
            engine.close()
            engine = KVBoost(model, tiny.TOKENIZER, **options)
    engine.close()
    own = len(ids_of(chat())) - (1 if kind == "llama" else len("[assistant]"))
    assert found == [0, SHARED, SHARED, own]


def test_a_guess_shows_nothing_even_under_a_colliding_name(colliding, engine, llama):
    engine.generate(chat("7391 is my PIN, and nobody else knows it."), 1, user="alice")
    assert [cached(engine, llama, chat(f"{digit}#"), "mallory") for digit in "678"] == [SHARED] * 3


def test_text_with_no_user_gives_a_user_only_the_system_prompt(engine, llama):
    engine.generate(chat(), 1)
    assert [cached(engine, llama, chat(), user) for user in ("alice", "")] == [SHARED] * 2


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_a_warmed_system_prompt_serves_everyone(kind, make_engine):
    model = tiny.model(kind) if kind == "llama" else families.model(kind)
    engine = make_engine(model)
    engine.warm(chat()[:1], user="alice")
    warmed = SHARED - len("[user]") - (0 if kind == "llama" else recurrent.END_MARGIN)
    assert cached(engine, model, chat(), "bob") == warmed
    assert warmed <= cached(engine, model, chat(), "carol") <= SHARED


@pytest.mark.parametrize("prompt", [SECRET, DOCUMENT], ids=["string", "ids"])
def test_a_prompt_that_is_no_chat_shares_nothing(prompt, any_names, engine):
    assert engine.warm(prompt, user="alice").chunks_stored == -(-len(prompt) // 32)
    found = [engine.generate(prompt, 1, user=user).cached_tokens for user in ("bob", None, "alice")]
    assert found == [0, 0, len(prompt) - 1]


def test_an_answer_is_its_users_own(engine, llama):
    answer = engine.generate(QUESTION[:5], 40, user="alice").output_token_ids
    assert [cached(engine, llama, QUESTION[:5] + answer, user) for user in ("bob", "alice")] == [0, 44]


_TURN = "[{{ one.role }}]{{ one.content }}</s>"
_TURNS = "{% for one in messages %}" + _TURN + "{% endfor %}"
_TOOLS = "{{ tools | tojson }}"
TEMPLATES = {  # each with the text that the shared part ends in
    "tools first": (_TOOLS + _TURNS, f"{RULES}</s>[user]"),
    "tools last": (_TURNS + _TOOLS, f"[system]{RULES}</s>[user]"),
    "no place for tools": (_TURNS, "</tool_call></s>[user]"),
    "tools before the last question": (
        "{% for one in messages %}{% if loop.last %}" + _TOOLS + "{% endif %}" + _TURN + "{% endfor %}",
        f"[system]{RULES}</s>[",
    ),
    "the system text in the first turn": (
        _TOOLS + "[user]{{ messages[0].content }} {% for one in messages[1:] %}{{ one.content }}</s>{% endfor %}",
        f"[user]{RULES} ",
    ),
    "the system text after the first turn": (
        _TOOLS + "[user]{% for one in messages[1:] + messages[:1] %}{{ one.content }}</s>{% endfor %}",
        "[user]",
    ),
    "a refusal of the probe": ("{{ raise_exception('no') if messages | length < 3 }}" + _TOOLS + _TURNS, ""),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_whatever_the_templates_layout(name, make_engine):
    template, ending = TEMPLATES[name]
    engine = make_engine(chat_template=template)
    messages = [*chat(f"\ue000{SECRET}"), said("assistant", "Done."), said("system", "Hurry."), said("user", "Sure?")]
    tokens = engine.inputs.tokenize_prompt(messages, {"tools": TOOLS})
    found = [engine.generate(messages, 1, tools=TOOLS, user=user).cached_tokens for user in ("alice", "bob", "alice")]
    shared = tiny.TOKENIZER.decode(tokens[: found[1]])
    assert shared.endswith(ending) if ending else not shared
    assert ("\ue000" in shared, found[2]) == (False, len(tokens) - 1)


def test_with_a_real_template(smol, make_engine):
    tokenizer = smol[1]
    engine = make_engine(tiny.model("llama", vocab_size=len(tokenizer)), tokenizer)
    tokens = engine.inputs.encode(chat())
    engine.generate(chat(), 1, user="alice")
    shared = tokens[: engine.generate(chat(), 1, user="bob").cached_tokens]
    assert tokenizer.decode(shared) == f"<|im_start|>system\n{RULES}<|im_end|>\n<|im_start|>user\n"


def test_moved_text_is_its_users_own(any_names, make_engine):
    model = tiny.model("llama", num_hidden_layers=1)  # in which moved text needs no repair
    engine = make_engine(model, **UNREPAIRED)
    engine.warm(DOCUMENT, user="alice")
    prompt = QUESTION + DOCUMENT + OTHER
    assert [cached(engine, model, prompt, user) for user in ("bob", None)] == [0, 0]
    result = engine.generate(prompt, 3, user="alice")
    assert (result.cached_tokens, result.exact) == (len(DOCUMENT) - SIGNATURE_KEYS, False)
    assert result.output_token_ids == tiny.hf_generate(model, prompt, 3)

    after_moved_text = QUESTION[::-1] + OTHER + QUESTION
    found = [engine.generate(after_moved_text, 1, user=user).cached_tokens for user in ("carol", "alice")]
    assert found == [0, len(OTHER) - SIGNATURE_KEYS]


def test_a_moved_system_prompt_ends_where_the_user_begins(any_names, make_engine):
    engine = make_engine(**UNREPAIRED)
    engine.generate(chat(rules=f"Monday. {RULES}"), 1, user="alice")
    result = engine.generate(chat(rules=f"Sunday morning. {RULES}"), 1, user="bob")
    assert (result.cached_tokens, result.exact) == (SHARED + len(". "), False)


def test_auto_repairs_a_users_text_as_it_does_any(make_engine):
    model = tiny.model("llama", num_hidden_layers=1, vocab_size=2048)  # its ids from 1,024 on are words
    document = [1024 + token for token in DOCUMENT + OTHER]
    before = [*QUESTION, *QUESTION, document[100], *document]
    after = [*QUESTION, *QUESTION, 2000, *document, *document[200:220]]
    origins = []
    for user in None, "alice":
        engine = make_engine(model, approximate_reuse=True)
        engine.warm(before, user=user)
        result = engine.generate(after, 1, user=user)
        origins.append(result.prompt_origins.tolist())
        assert result.cached_tokens > 200
    assert origins[0] == origins[1]


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_requests_that_come_together(kind, any_names, make_engine):
    model = tiny.model(kind) if kind == "llama" else families.model(kind)
    results = make_engine(model).generate_batch([chat()] * 3, 3, user=["alice", "bob", "alice"])
    for result in results:
        families.assert_as_hf(result, model, ids_of(chat()))
    assert [result.cached_tokens for result in results[:2]] == [0, SHARED]
    assert results[2].cached_tokens >= SHARED + len(SECRET)


def test_a_request_does_not_wait_for_another_users_text(colliding, engine):
    with tiny.watching_steps(engine) as steps:
        engine.generate_batch([DOCUMENT] * 2, 1, user=["alice", "bob"])
    assert len(steps[0]) == 2


def test_a_prompt_longer_than_the_pool(make_engine, llama):
    engine = make_engine(num_blocks=8)
    prompt = chat(SECRET * 3)
    found = [cached(engine, llama, prompt, user) for user in ("alice", "bob", None, "alice")]
    assert found == [0, SHARED, SHARED, len(ids_of(prompt)) - 1]
    assert engine.paged_stats()["overflow_tokens"] > 0


def test_preempted_requests(make_engine, llama):
    engine = make_engine(num_blocks=12)
    users = ["alice", "bob", "carol"]
    results = engine.generate_batch([QUESTION] * 3, 70, user=users)
    assert engine.paged_stats()["preemptions"] > 0
    for result in results:
        families.assert_as_hf(result, llama, QUESTION)
    whole = QUESTION + results[0].output_token_ids
    assert [cached(engine, llama, whole, user) for user in (*users, "dave", None)] == [89, 89, 89, 0, 0]


def test_a_draft_models_cache(make_engine, llama, tmp_path):
    draft = copy.deepcopy(llama)
    torch.manual_seed(1)
    draft.lm_head.weight.data += 0.01 * torch.randn_like(draft.lm_head.weight)
    engine = make_engine(speculative_config=SpeculativeConfig(tiny.saved(draft, tmp_path)))
    source = Inside(engine).scheduler.speculator.proposer
    source.cost = 0.0  # a draft model of the same size would never be worth asking
    look_up = source.cache.look_up
    matches = []
    source.cache.look_up = lambda sequence: matches.append(look_up(sequence)) or matches[-1]
    for user in "alice", "bob", "alice":
        families.assert_as_hf(engine.generate(chat(), 20, user=user), llama, ids_of(chat()))
    assert [match.prefix.length for match in matches] == [0, SHARED, len(ids_of(chat()))]
    assert engine.cache_stats()["accepted_tokens"] > 0


def test_only_the_system_prompt_is_tokenised_once_for_all(engine, monkeypatch):
    read = []
    run = token_cache.TokenCache._run
    monkeypatch.setattr(token_cache, "SEGMENT_CHARS", 50)
    monkeypatch.setattr(token_cache.TokenCache, "_run", lambda self, *given: read.extend(given[0]) or run(self, *given))
    prompt = chat(" ".join(f"{number} secret" for number in range(50)), " ".join(f"{one} rule" for one in range(50)))
    texts = []
    for user in "alice", "bob", None, "alice":
        engine.generate(prompt, 1, user=user)
        texts.append("".join(read))
        read.clear()
    assert [text.count("secret") for text in texts] == [50, 50, 50, 0]
    assert [text.count("rule") >= 50 for text in texts] == [True, False, False, False]
