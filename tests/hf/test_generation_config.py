"""Each setting of a model's generation config that changes an answer is applied, or refused by name."""

import json

import pytest

from kvboost_triton import KVBoost
from kvboost_triton.cli import main
from tests.support import families, tiny

PROMPT = tiny.tokens(12)


def applied(answer):
    return {
        "suppress_tokens": {"suppress_tokens": [answer[2], 5000]},
        "begin_suppress_tokens": {"begin_suppress_tokens": answer[:1]},
        "min_new_tokens": {"eos_token_id": answer[1], "min_new_tokens": 4},
        "min_length": {"eos_token_id": answer[1], "min_length": len(PROMPT) + 4},
        "bad_words_ids": {"bad_words_ids": [answer[1:3]]},
        "sequence_bias": {"sequence_bias": [[[answer[0], 7], 50.0]], "repetition_penalty": 1.3},
        "no_repeat_ngram_size": {"sequence_bias": [[[7], 50.0]], "no_repeat_ngram_size": 2},
        "forced_eos_token_id": {"forced_eos_token_id": 9, "eos_token_id": 9, "min_new_tokens": 8},
    }


def with_settings(model, folder, settings):
    (tiny.saved(model, folder) / "generation_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize("name", applied([0] * 3))
def test_a_setting_is_applied_as_transformers_applies_it(name, llama, tmp_path):
    settings = applied(tiny.hf_generate(llama, PROMPT, 3))[name]
    others = {key: value for key, value in settings.items() if key != name}
    expected = tiny.hf_generate(llama, PROMPT, 8, **settings)
    assert expected != tiny.hf_generate(llama, PROMPT, 8, **others)
    with KVBoost.from_pretrained(with_settings(llama, tmp_path, settings), dtype="float32", num_blocks=8) as engine:
        assert engine.generate(PROMPT, 8, logit_bias={3: 0.0}).output_token_ids == expected


def test_stop_strings_and_a_forced_first_token(llama, tmp_path):
    folder = with_settings(llama, tmp_path, {"forced_bos_token_id": tiny.TOKENIZER.encode("x")[0], "stop_strings": "x"})
    with KVBoost.from_pretrained(folder, num_blocks=8) as engine:
        assert (engine.generate([1], 8).generated_tokens, engine.generate([1], 1, stop=[]).output_text) == (1, "x")


def test_the_models_temperature_applies_unless_the_request_has_one(llama, tmp_path):
    with KVBoost.from_pretrained(with_settings(llama, tmp_path, {"temperature": 0.01}), num_blocks=8) as engine:
        draw = {"do_sample": True, "seed": 0}
        own = engine.generate(PROMPT, 8, **draw).output_token_ids
        assert own == engine.generate_batch([PROMPT], 8, **draw)[0].output_token_ids
        cold, warm = (engine.generate(PROMPT, 8, temperature=one, **draw).output_token_ids for one in (0.01, 1))
        assert own == cold != warm


@pytest.mark.parametrize("settings", [{"num_beams": 4}, {"guidance_scale": 2.0}, {"penalty_alpha": 0.6}])
def test_what_cannot_be_applied_is_refused_with_a_way_out(settings, llama, tmp_path, capsys):
    folder = with_settings(llama, tmp_path, settings)
    (name,) = settings
    with pytest.raises(ValueError, match=f"sets {name}=.*override_generation_config"):
        KVBoost.from_pretrained(folder, num_blocks=8)
    with KVBoost.from_pretrained(folder, dtype="float32", override_generation_config={name: None}) as engine:
        tiny.assert_as_hf(engine.generate(PROMPT, 3), llama, PROMPT, 3)
    flags = ["--override-generation-config", json.dumps({name: None}), "--max-new-tokens", "1", "--num-blocks", "8"]
    assert main(["generate", "Hello", "--model", str(folder), *flags]) == 0


def test_a_filter_is_refused_only_where_it_would_count(llama, tmp_path):
    with KVBoost.from_pretrained(with_settings(llama, tmp_path, {"typical_p": 0.5}), num_blocks=8) as engine:
        assert engine.generate(PROMPT, 2).generated_tokens == 2
        with pytest.raises(ValueError, match="typical_p"):
            engine.generate(PROMPT, 2, do_sample=True)


def test_an_override_of_an_unknown_setting_is_refused(llama):
    with pytest.raises(ValueError, match="not 'temprature'"):
        KVBoost(llama, tiny.TOKENIZER, num_blocks=8, override_generation_config={"temprature": 1})


def test_an_end_of_text_that_only_the_text_config_names(tmp_path):
    model = families.model("qwen3_5")
    answer = tiny.hf_generate(model, PROMPT, 3)
    (tiny.saved(model, tmp_path) / "generation_config.json").unlink()
    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"]["eos_token_id"] = answer[-1]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with KVBoost.from_pretrained(tmp_path, dtype="float32", num_blocks=16) as engine:
        assert engine.generate(PROMPT, 12).output_token_ids == answer


@tiny.needs("llguidance")
def test_a_grammar_keeps_min_new_tokens_for_as_long_as_it_can_go_on(make_engine):
    model = tiny.model("llama")
    model.generation_config.eos_token_id = 257
    engine = make_engine(model)
    keen = {"logit_bias": {257: 100}}
    assert engine.generate(PROMPT, 12, regex="[a-z]+", **keen).generated_tokens == 2
    assert len(engine.generate(PROMPT, 12, regex="[a-z]+", min_new_tokens=5, **keen).output_text) == 5
    assert len(engine.generate(PROMPT, 12, regex="[a-z]{1,3}", min_new_tokens=5, **keen).output_text) == 3


def test_warm_takes_no_salt_for_an_offset(engine):
    with pytest.raises(ValueError, match="cache_salt"):
        engine.warm(PROMPT, "tenant-a")
    assert engine.generate(PROMPT, 1).cached_tokens == 0
