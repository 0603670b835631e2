"""`from_pretrained` finds a checkpoint's files, or says which one is wrong and what to do about it."""

import json

import pytest
import tokenizers
import transformers

from kvboost_triton import KVBoost
from kvboost_triton.loading import pretrained
from kvboost_triton.options import EngineOptions
from tests.support import downloads, tiny


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    downloads.forbid_requests(monkeypatch)


@pytest.fixture
def gguf_path(llama, tmp_path):
    return pytest.importorskip("tests.support.llama_cpp").convert(llama, tmp_path)


def test_a_gguf_file_without_an_extension(gguf_path, llama):
    blob = gguf_path.rename(gguf_path.with_name("sha256-abc"))
    assert pretrained.outline(str(blob), EngineOptions()).config.model_type == "llama"
    with KVBoost.from_pretrained(blob, dtype="float32", num_blocks=8) as engine:
        tiny.assert_as_hf(engine.generate(tiny.tokens(5), 2), llama, tiny.tokens(5), 2)


def test_a_folder_of_gguf_files_and_a_file_of_another_format(gguf_path):
    with pytest.raises(FileNotFoundError, match=r"has no config\.json.*gguf_file=.*converted\.gguf"):
        KVBoost.from_pretrained(gguf_path.parent)
    with pytest.raises(ValueError, match=r"model\.safetensors is a file.*name the folder"):
        KVBoost.from_pretrained(gguf_path.parent / "safetensors" / "model.safetensors")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_size": "64"}, r"(?s)checkpoint.config\.json\. Mend it.*hidden_size"),
        ({"model_type": "novel"}, r"checkpoint.config\.json has the model_type 'novel'.*Upgrade transformers"),
        ({"intermediate_size": 32}, r"down_proj\.weight in .*checkpoint is \[64, 96\], .*config\.json .* \[64, 32\]"),
    ],
)
def test_what_is_wrong_with_a_config(changes, cause, llama, tmp_path):
    file = tiny.saved(llama, tmp_path / "checkpoint") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(ValueError, match=cause):
        KVBoost.from_pretrained(file.parent)


@pytest.mark.parametrize("kind", ["llama", "qwen2"])  # for Qwen2, transformers makes up an empty tokenizer
def test_a_checkpoint_without_a_tokenizer_takes_the_roots(kind, tmp_path):
    root = tmp_path / "repository"
    tiny.model(kind).save_pretrained(root / "inner")
    with pytest.raises(ValueError, match=r"(?s)repository.*tokenizer="):
        KVBoost.from_pretrained(root, subfolder="inner")
    tiny.TOKENIZER.save_pretrained(root)
    downloads.put_in_cache(root, tmp_path / "cache", "some/model", "v2")
    cached = {"cache_dir": tmp_path / "cache", "revision": "v2", "local_files_only": True}
    for name, hub in (str(root), {}), ("some/model", cached):
        loaded = pretrained.load(name, EngineOptions(), hub | {"subfolder": "inner"})
        assert loaded.tokenizer.encode("text", add_special_tokens=False) == tiny.TOKENIZER.encode(
            "text", add_special_tokens=False
        )


def word_tokenizer(words, added=()):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id_ for id_, word in enumerate(words)}, words[0]))
    backend.add_tokens(list(added))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def test_a_tokenizer_must_have_the_tokens_of_a_gguf_file(gguf_path):
    vocabulary = pretrained.load(str(gguf_path), EngineOptions(), {}).tokenizer.get_vocab()
    tokens = sorted(vocabulary, key=vocabulary.get)
    pretrained.load(str(gguf_path), EngineOptions(), {}, word_tokenizer(["respelt", *tokens[1:-10]], ["<added>"]))
    with pytest.raises(ValueError, match=r"another model's: 260 of its 260 tokens .*converted\.gguf.*tokenizer="):
        KVBoost.from_pretrained(gguf_path, tokenizer=word_tokenizer(tokens[::-1]))


def test_a_tokenizer_must_not_have_more_ordinary_tokens_than_the_model(llama, tmp_path):
    words = list(map(str, range(tiny.VOCABULARY)))
    pretrained.load(str(tiny.saved(llama, tmp_path)), EngineOptions(), {}, word_tokenizer(words, ["<added>"]))
    with pytest.raises(ValueError, match=r"another model's: its ids go up to 260, .* has 260 tokens.*tokenizer="):
        KVBoost.from_pretrained(tmp_path, tokenizer=word_tokenizer([*words, "more"]))
