"""Where `from_pretrained` finds a checkpoint's files and its tokenizer."""

import json
import shutil
from pathlib import Path

import pytest
import transformers

from kvboost_triton import KVBoost, SpeculativeConfig, boost
from tests.support import downloads, families, tiny

PROMPT = tiny.tokens(20)
SMALL = {"dtype": "float32", "num_blocks": 8}
CHAT = [{"role": "user", "content": "Hi there"}]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    downloads.forbid_requests(monkeypatch)


@pytest.fixture(params=["plain", "quantised"])
def saved(request, tmp_path):
    """A checkpoint in the subfolder `inner`, and transformers' model with its weights."""
    folder = tmp_path / "repository" / "inner"
    if request.param == "plain":
        return tiny.saved(model := tiny.model("llama"), folder), model
    quantisers = pytest.importorskip("tests.support.quantisers")
    return folder, quantisers.save(tiny.model("llama"), folder, "FP8 by channel")


def assert_loads(model, name, **options):
    with KVBoost.from_pretrained(name, **SMALL, **options) as engine:
        families.assert_as_hf(engine.generate(PROMPT, 3), model, PROMPT)
        assert engine.tokenizer.encode("a text") == tiny.TOKENIZER.encode("a text")
        return engine.tokenizer


def test_a_subfolder_here_and_in_the_hubs_cache(saved, tmp_path):
    folder, model = saved
    assert_loads(model, folder.parent, subfolder="inner")
    with pytest.raises(OSError, match=r"there is no folder .*other"):
        KVBoost.from_pretrained(folder.parent, subfolder="other")
    downloads.put_in_cache(folder.parent, tmp_path / "cache", "some/model", "v2")
    where = {"cache_dir": tmp_path / "cache", "revision": "v2", "local_files_only": True}
    assert_loads(model, "some/model", subfolder="inner", **where)
    with pytest.raises(OSError, match="some/other"):
        KVBoost.from_pretrained("some/other", **where)


def test_a_tokenizer_as_an_object_a_folder_or_a_name(saved, tmp_path):
    folder, model = saved
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(ValueError, match=r"the tokenizer of .*inner cannot be loaded(?s:.*)tokenizer="):
        KVBoost.from_pretrained(folder)
    assert assert_loads(model, folder, tokenizer=tiny.TOKENIZER) is tiny.TOKENIZER
    tiny.TOKENIZER.save_pretrained(folder.parent)
    assert_loads(model, folder, tokenizer=folder.parent)
    downloads.put_in_cache(folder.parent, tmp_path / "cache", "some/model", "v2")
    downloads.put_in_cache(folder.parent, tmp_path / "cache", "some/tokenizer")
    where = {"cache_dir": tmp_path / "cache", "revision": "v2", "local_files_only": True, "subfolder": "inner"}
    for name in "some/model", "some/tokenizer":  # only the model's own repository has its revision
        assert_loads(model, "some/model", tokenizer=name, **where)


def test_what_is_wrong_with_an_option(llama, tmp_path):
    folder = tiny.saved(llama, tmp_path / "model")
    transformers.Qwen2Config().save_pretrained(tmp_path / "bare")
    (shutil.copytree(folder, tmp_path / "damaged") / "tokenizer.json").write_text("{")
    for options, cause in [
        ({"tokenizer": 3}, "tokenizer must be a transformers tokenizer, not int"),
        ({"tokenizer": tmp_path / "missing"}, "there is no folder .*missing"),
        ({"tokenizer": "some/missing", "local_files_only": True}, "some/missing"),
        ({"tokenizer": folder / "tokenizer.json"}, "takes a folder or a name on the Hub"),
        ({"tokenizer": tmp_path / "bare"}, "bare has no tokenizer's files"),
        ({"tokenizer": tmp_path / "damaged"}, r"damaged.tokenizer\.json"),
        ({"subfolder": 3}, "subfolder must be a path"),
        ({"local_files_only": "no"}, "local_files_only must be True or False"),
    ]:
        with pytest.raises((OSError, ValueError), match=cause):
            KVBoost.from_pretrained(folder, **options)


def test_a_draft_model_and_an_adapter_share_the_cache_but_not_the_subfolder(llama, tmp_path):
    peft = pytest.importorskip("peft")
    folder = tiny.saved(llama, tmp_path / "repository" / "inner")
    adapted = peft.get_peft_model(tiny.model("llama"), peft.LoraConfig(target_modules=["q_proj"]))
    adapted.save_pretrained(tmp_path / "adapter")
    cache = tmp_path / "cache"
    downloads.put_in_cache(folder.parent, cache, "some/model", "v2")
    downloads.put_in_cache(folder, cache, "some/draft")
    downloads.put_in_cache(tmp_path / "adapter", cache, "some/adapter")
    where = {"cache_dir": cache, "revision": "v2", "local_files_only": True, "subfolder": "inner"}
    drafting = SpeculativeConfig(draft_model_id="some/draft")
    with KVBoost.from_pretrained("some/model", speculative_config=drafting, **where, **SMALL) as engine:
        engine.load_adapter("idle", "some/adapter")
        tiny.assert_as_hf(engine.generate(PROMPT, 3, adapter="idle"), llama, PROMPT, 3)
        with pytest.raises(OSError, match="some/other"):
            engine.load_adapter("other", "some/other")


def test_a_single_file_wins_over_a_stale_index(saved):
    folder, model = saved
    index = {"metadata": {}, "weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_loads(model, folder)


@pytest.fixture
def mistral(tmp_path):
    """A Mistral and its folder, with the first 2,000 tokens of a real tekken.json beside tokenizer.json."""
    data = Path(pytest.importorskip("mistral_common").__file__).parent / "data"
    tekken = json.loads((data / "tekken_240911.json").read_bytes())
    tekken["vocab"] = tekken["vocab"][:1000]
    tekken["config"] |= {"default_vocab_size": 2000, "num_vocab_tokens": 1000}
    model = tiny.model("mistral", vocab_size=2000, sliding_window=None)
    (tiny.saved(model, tmp_path) / "tekken.json").write_text(json.dumps(tekken))
    return transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(tiny.DEVICE), tmp_path


def test_a_mistral_with_tokenizer_json_reads_that(mistral):
    model, folder = mistral
    assert_loads(model, folder)
    with boost(model, num_blocks=8) as engine:
        assert engine.tokenizer.encode("a text") == tiny.TOKENIZER.encode("a text")


@pytest.mark.parametrize("way", ["from_pretrained", "tokenizer=", "KVBoost", "boost", "boost alone"])
def test_mistrals_own_tokenizer_gives_its_ids(way, mistral):
    model, folder = mistral
    for name in "tokenizer.json", "tokenizer_config.json", "chat_template.jinja":
        (folder / name).unlink(missing_ok=True)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert type(theirs).__name__ == "MistralCommonBackend"
    make = {
        "from_pretrained": lambda: KVBoost.from_pretrained(folder, **SMALL),
        "tokenizer=": lambda: KVBoost.from_pretrained(folder, tokenizer=theirs, **SMALL),
        "KVBoost": lambda: KVBoost(model, theirs, **SMALL),
        "boost": lambda: boost(model, theirs, **SMALL),
        "boost alone": lambda: boost(model, **SMALL),
    }
    with make[way]() as engine:
        chat = engine.generate(CHAT, 3)
        text = engine.generate("Hi there", 3)
    tiny.assert_as_hf(chat, model, theirs.apply_chat_template(CHAT)["input_ids"], 3)
    tiny.assert_as_hf(text, model, theirs.encode("Hi there"), 3)
    assert text.output_text == theirs.decode(text.output_token_ids, skip_special_tokens=True)


def test_mistrals_own_tokenizer_of_sentencepiece_is_refused(llama):
    data = Path(pytest.importorskip("mistral_common").__file__).parent / "data"
    pytest.importorskip("sentencepiece")
    with pytest.raises(ValueError, match=r"tokenizer\.model\.v1.*mistral_format=False"):
        KVBoost(llama, transformers.MistralCommonBackend(data / "tokenizer.model.v1"))


def test_a_subclass_gets_the_model_in_its_constructor(llama, tmp_path):
    class Subclass(KVBoost):
        def __init__(self, model, tokenizer, **options):
            self.model_type = model.config.model_type
            super().__init__(model, tokenizer, **options)

    with Subclass.from_pretrained(tiny.saved(llama, tmp_path), num_blocks=8) as engine:
        assert engine.model_type == "llama"
        tiny.assert_as_hf(engine.generate([1, 2, 3], 2), llama, [1, 2, 3], 2)
