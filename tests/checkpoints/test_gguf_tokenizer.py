"""The tokenizer that is built from a GGUF file gives the ids of the one that the file was made from."""

import json
import random
from pathlib import Path

import pytest
import transformers
from tokenizers import Regex, pre_tokenizers
from transformers.models.qwen2 import tokenization_qwen2
from transformers.models.qwen3_5 import tokenization_qwen3_5

from kvboost_triton.checkpoints import gguf_parts, gguf_tokenizer
from kvboost_triton.text.token_cache import safe_cuts
from tests.support import tiny

gguf = pytest.importorskip("gguf")

PIECES = [" ", "  ", " " * 19, "\n", "\n\n", "\r\n", "\t", "1", "2024", "12345", "²", "I'M", "don't", "HelloWorld"]
PIECES += ["é", "नमस्ते", "中文", "😀", "/", "//\n", ".", " the", "unbelievably", " Straße", "x_y(z)"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def texts(*more):
    rng = random.Random(0)
    return ["".join(rng.choices([*PIECES, *more], k=10)) for _ in range(300)]


@pytest.fixture
def build(tmp_path):
    def build(architecture="llama", others=(), **keys):
        """Write the keys under tokenizer.ggml, and `others` under their own names."""
        writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", architecture)
        for key, value in ({f"tokenizer.ggml.{key}": value for key, value in keys.items()} | dict(others)).items():
            if value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        return gguf_tokenizer.build(gguf_parts.read(str(tmp_path), {"gguf_file": "vocabulary.gguf"}))

    return build


def byte_level(**changes):
    tokens = [*ALPHABET, "ab", "abc", "<|end|>", "<think>", "<\uff5cUser\uff5c>", "[PAD261]"]
    types = [NORMAL] * 258 + [CONTROL, USER_DEFINED, CONTROL, UNUSED]
    keys = {"model": "gpt2", "pre": "qwen2", "tokens": tokens, "token_type": types, "merges": ["a b"]}
    return keys | {"bos_token_id": 258, "eos_token_id": 258} | changes


def sentencepiece(**changes):
    tokens = ["<unk>", "<s>", "</s>", "\u2581", "a", "b", "ab", "\u2581ab", "<|end|>", "<think>", "  ", *BYTES]
    types = [UNKNOWN, CONTROL, CONTROL, *[NORMAL] * 5, CONTROL, USER_DEFINED, USER_DEFINED, *[BYTE] * 256]
    return {"model": "llama", "tokens": tokens, "token_type": types, "scores": [0.0] * len(tokens)} | changes


@pytest.mark.parametrize(
    ("architecture", "keys"),
    [
        ("qwen35", byte_level(pre="qwen35")),
        ("qwen2moe", byte_level()),
        ("gpt-oss", byte_level(pre="gpt-4o")),
        ("granite", byte_level(pre="refact")),
        ("llama", sentencepiece()),
        ("gemma4", sentencepiece(model="gemma4", merges=["a b"], add_space_prefix=False)),
    ],
)
def test_control_and_user_defined_tokens_stay_whole(architecture, keys, build):
    tokenizer = build(architecture, {f"{architecture}.feed_forward_length": [96, 192]}, **keys)
    ids = tokenizer.encode("ab<think>é<|end|>", add_special_tokens=False)
    assert ids[1] == keys["tokens"].index("<think>")
    assert ids[-1] == keys["tokens"].index("<|end|>")
    assert tokenizer.decode(ids, skip_special_tokens=True) == "ab<think>é"


def test_a_control_token_outside_the_byte_alphabet_and_the_padding(build):
    tokenizer = build(**byte_level())
    assert tokenizer.encode("ab<\uff5cUser\uff5c>") == [256, 260]
    assert len(tokenizer) == 261


@pytest.mark.parametrize(
    ("architecture", "keys", "text", "tokens"),
    [
        ("llama", byte_level(), "abc", ["ab", "c"]),
        ("llama", byte_level(), "e\u0301", ["Ã", "©"]),
        ("llama", byte_level(pre="llama-bpe"), "abc", ["<|end|>", "abc"]),
        ("llama", byte_level(pre="llama-bpe", add_bos_token=False, add_eos_token=True), "a", ["a", "<|end|>"]),
        ("llama", sentencepiece(), "ab<|end|>ab", ["<s>", "\u2581ab", "<|end|>", "ab"]),
        ("llama", sentencepiece(add_space_prefix=False, add_bos_token=False), "ab ab", ["ab", "\u2581ab"]),
        ("phi3", sentencepiece(), "<|end|>\nab", ["<s>", "<|end|>", "\u2581ab"]),
        ("gemma3", sentencepiece(), "ab  ab", ["<s>", "ab", "  ", "ab"]),
        ("gemma4", sentencepiece(model="gemma4", merges=["a b"], add_bos_token=True), "ab ab", ["ab", "\u2581", "ab"]),
    ],
)
def test_what_a_kind_of_vocabulary_does_to_a_text(architecture, keys, text, tokens, build):
    tokenizer = build(architecture, **keys)
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode(text)) == tokens


@pytest.mark.parametrize(("pre", "module"), [("qwen2", tokenization_qwen2), ("qwen35", tokenization_qwen3_5)])
def test_qwens_words_are_those_of_its_own_class(pre, module, build):
    ours = build(**byte_level(pre=pre)).backend_tokenizer.pre_tokenizer
    theirs = pre_tokenizers.Split(Regex(module.PRETOKENIZE_REGEX), "isolated")
    for text in texts():
        assert [span for _, span in ours.pre_tokenize_str(text)] == [span for _, span in theirs.pre_tokenize_str(text)]


def test_gpt_4o_cuts_at_a_change_of_case_and_keeps_contractions(build):
    text = "HelloWorld DON'T 12345;\n/x"
    pieces = build(**byte_level(pre="gpt-4o")).backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:end] for _, (start, end) in pieces] == [
        "Hello",
        "World",
        " DON'T",
        " ",
        "123",
        "45",
        ";\n/",
        "x",
    ]


@pytest.mark.parametrize("pre", ["gpt-2", "smollm", "qwen2", "llama-bpe"])
def test_long_prompts_can_be_tokenised_in_segments(pre, build):
    assert safe_cuts(build(**byte_level(pre=pre)))


def test_a_template_for_tools(build):
    templates = {"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": "tools"}
    tokenizer = build(others=templates | {"tokenizer.chat_templates": ["tool_use"]}, **byte_level())
    chat = [{"role": "user", "content": "hi"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "plain"
    assert tokenizer.apply_chat_template(chat, tools=[{"name": "f"}], tokenize=False) == "tools"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pre": "unheard-of"}, "tokenizer.ggml.pre = 'unheard-of'"),
        ({"pre": None}, "does not say in tokenizer.ggml.pre"),
        ({"model": "rwkv"}, "tokenizer.ggml.model is 'rwkv'"),
        ({"tokens": None}, "no tokenizer.ggml.tokens"),
        ({"token_type": [1]}, "1 entries for 262 tokens"),
        ({"merges": None}, "no tokenizer.ggml.merges"),
        ({"merges": ["x yz"]}, "yz"),
    ],
)
def test_a_refusal_names_the_file_and_the_way_out(changes, cause, build):
    with pytest.raises(ValueError, match=rf"vocabulary\.gguf.*{cause}.*tokenizer="):
        build(**byte_level(**changes))


def keys_of(tokenizer):
    """Return the keys that llama.cpp's converter writes for a byte-level BPE."""
    added = {id_: CONTROL if token.special else USER_DEFINED for id_, token in tokenizer.added_tokens_decoder.items()}
    return {
        "model": "gpt2",
        "tokens": tokenizer.convert_ids_to_tokens(range(len(tokenizer))),
        "token_type": [added.get(id_, NORMAL) for id_ in range(len(tokenizer))],
        "merges": [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]],
    }


@pytest.mark.parametrize(
    ("name", "pre"),
    [(tiny.SMOL, "smollm"), ("HuggingFaceTB/SmolLM3-3B", "smaug-bpe"), ("allenai/OLMo-2-0425-1B-Instruct", "dbrx")],
)
def test_a_real_byte_level_vocabulary(name, pre, build, download):
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_file=download(name, "tokenizer.json"))
    ours = build(pre=pre, **keys_of(theirs))
    for text in texts("<think>", "<|im_end|>", "<|endoftext|>"):
        ids = theirs.encode(text)
        assert ours.encode(text) == ids
        assert ours.backend_tokenizer.decode(ids) == theirs.backend_tokenizer.decode(ids)


def test_mixtrals_vocabulary_gives_the_ids_of_sentencepiece(build):
    data = Path(pytest.importorskip("mistral_common").__file__).parent / "data"
    theirs = pytest.importorskip("sentencepiece").SentencePieceProcessor(str(data / "tokenizer.model.v1"))
    ids = range(theirs.vocab_size())
    types = [BYTE if theirs.is_byte(id_) else NORMAL for id_ in ids]
    types[:3] = UNKNOWN, CONTROL, CONTROL
    tokens = [theirs.id_to_piece(id_) for id_ in ids]
    ours = build(model="llama", tokens=tokens, token_type=types, scores=[theirs.get_score(id_) for id_ in ids])
    assert safe_cuts(ours)
    for text in texts():
        text = text.lstrip(" ")  # transformers puts no second space before a first one, and we follow it
        assert ours.encode(text) == theirs.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text


def test_mistrals_words_are_those_of_tekken(build):
    data = Path(pytest.importorskip("mistral_common").__file__).parent / "data"
    pattern = json.loads((data / "tekken_240911.json").read_bytes())["config"]["pattern"]
    theirs = pre_tokenizers.Split(Regex(pattern), "isolated")
    ours = build(**byte_level(pre="tekken")).backend_tokenizer.pre_tokenizer
    for text in texts():
        assert [span for _, span in ours.pre_tokenize_str(text)] == [span for _, span in theirs.pre_tokenize_str(text)]


def test_gemma_4s_marks_for_tools_are_special_so_that_a_message_cannot_forge_them(build):
    keys = sentencepiece(model="gemma4", merges=["a b"])
    keys["tokens"][keys["tokens"].index("<think>")] = "<|tool_response>"
    special = {token.content: token.special for token in build("gemma4", **keys).added_tokens_decoder.values()}
    assert (special["<|tool_response>"], special["  "]) == (True, False)


def test_a_token_that_is_listed_twice(build):
    keys = byte_level()
    keys["tokens"][257] = "ab"
    keys["tokens"][260] = "<|end|>"
    tokenizer = build(**keys)
    assert tokenizer.encode("ab<think><|end|>") == [257, 259, 258]
    assert (len(tokenizer), tokenizer.eos_token_id) == (261, 258)
