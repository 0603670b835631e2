"""A LoRA adapter answers as the model with that adapter merged in."""

import copy
import gc
import json
import shutil
import weakref

import pytest

from bench.inside import Inside
from kvboost_triton import KVBoost, StreamingConfig
from tests.support import awq_checkpoints, tiny
from tests.support.adapters import adapt

peft = pytest.importorskip("peft")
PROMPT = tiny.tokens(70)


@pytest.fixture(scope="module")
def two(llama, tmp_path_factory):
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(2)]
    return [(folder, adapt(llama, folder, seed)) for seed, folder in enumerate(folders)]


@pytest.mark.parametrize(
    ("kind", "settings", "options"),
    [
        ("llama", {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]}, {}),
        ("qwen3", {"use_rslora": True, "rank_pattern": {"up_proj": 2}, "alpha_pattern": {"o_proj": 3}}, {}),
        ("phi3", {"lora_dropout": 0.5}, {}),
        ("mistral", {"target_modules": ["q_proj", "lm_head"]}, {}),
        ("gemma2", {}, {"streaming_config": StreamingConfig(keep_first_k=0)}),
    ],
)
def test_output_is_the_merged_models(kind, settings, options, make_engine, tmp_path):
    model = tiny.model(kind)
    merged = adapt(model, tmp_path, **settings)
    engine = make_engine(model, **options)
    engine.load_adapter("one", tmp_path)
    for cached in 0, 69:
        for name, expected in ("one", merged), (None, model):
            tiny.assert_as_hf(result := engine.generate(PROMPT, 6, adapter=name), expected, PROMPT, 6)
            assert result.cached_tokens == cached
    assert tiny.hf_generate(merged, PROMPT, 6) != tiny.hf_generate(model, PROMPT, 6)


def test_over_4_bit_layers(awq, tmp_path):
    model = tiny.model("qwen2", **awq_checkpoints.SIZES)
    awq_checkpoints.save(tmp_path, model, *awq_checkpoints.quantise(awq, model))
    merged = adapt(model, tmp_path / "adapter")
    with KVBoost.from_pretrained(tmp_path, dtype="float32", num_blocks=16) as engine:
        engine.load_adapter("one", tmp_path / "adapter")
        tiny.assert_as_hf(engine.generate(PROMPT, 4, adapter="one"), merged, PROMPT, 4)


@pytest.mark.parametrize("pages", [256, 12])
def test_one_step_serves_every_adapter(pages, two, make_engine, llama):
    engine = make_engine(num_blocks=pages)
    names = ["a", None, "b", "a"]
    turns = []
    engine.load_adapter("a", two[0][0])
    engine.load_adapter("b", two[1][0])
    runner = Inside(engine).runner
    launch = Inside(engine).runner.launch
    runner.launch = lambda step: turns.append({rows.adapter for rows in step.sequences}) or launch(step)
    results = engine.generate_batch([PROMPT] * 4, 20, adapter=names)
    for result, model in zip(results, [two[0][1], llama, two[1][1], two[0][1]], strict=True):
        tiny.assert_as_hf(result, model, PROMPT, 20)
    assert [result.cached_tokens for result in results][:3] == [0, 0, 0]
    assert pages == 12 or (len(turns[3]), results[3].cached_tokens) == (3, 69)


@pytest.mark.usefixtures("sure_hits")
def test_the_weights_and_not_the_name_are_the_identity(two, make_engine, tmp_path):
    engine = make_engine(disk_cache_dir=tmp_path)
    for (folder, merged), cached in zip([*two, two[0]], [0, 0, 69], strict=True):
        engine.load_adapter("name", folder)
        tiny.assert_as_hf(result := engine.generate(PROMPT, 3, adapter="name"), merged, PROMPT, 3)
        assert result.cached_tokens == cached
    engine.flush()
    later = make_engine(disk_cache_dir=tmp_path)
    later.load_adapter("another", two[1][0])
    document = tiny.tokens(90, 5)
    assert later.warm(document, adapter="another").token_count == 90
    for name in None, "another":
        moved = later.generate([1, 2, 3, 4, *document, *tiny.tokens(15, 6)], 1, adapter=name, approximate_reuse=True)
        assert moved.cached_tokens + moved.recomputed_tokens == (90 if name else 0)
    assert [later.generate(PROMPT, 1, adapter=name).cached_tokens for name in ("another", None)] == [69, 0]


def test_a_request_under_way_keeps_its_adapter_which_is_then_freed(two, engine):
    engine.load_adapter("a", two[0][0])
    adapter = weakref.ref(Inside(engine).adapters["a"])
    generation = engine.submit(PROMPT, 200, adapter="a")
    engine.unload_adapter("a")
    tiny.assert_as_hf(generation.result(), two[0][1], PROMPT, 200)
    tiny.assert_idle(engine)
    gc.collect()
    assert adapter() is None
    for call in lambda: engine.generate(PROMPT, adapter="a"), lambda: engine.unload_adapter("a"):
        with pytest.raises(ValueError, match="no adapter 'a'"):
            call()


def test_an_adapter_outlasts_a_cast_of_the_callers_model(make_engine, tmp_path):
    model = tiny.model("llama").bfloat16()
    merged = adapt(copy.deepcopy(model).float(), tmp_path)
    (engine := make_engine(model)).load_adapter("name", tmp_path)
    shutil.rmtree(tmp_path)
    model.float()
    tiny.assert_as_hf(engine.generate(PROMPT, 3, adapter="name"), merged, PROMPT, 3)


@pytest.mark.gpu
def test_a_graph_never_replays_another_adapter(make_engine, tmp_path):
    model = tiny.model("llama", num_hidden_layers=1, max_position_embeddings=64)
    engine = make_engine(model, backend="triton")
    for seed in 1, 2:
        merged = adapt(model, tmp_path, seed)
        engine.load_adapter("name", tmp_path)
        for result, expected in zip(
            engine.generate_batch([[5], [5]], 2, adapter=["name", None]), (merged, model), strict=True
        ):
            tiny.assert_as_hf(result, expected, [5], 2)
    assert engine.paged_stats()["graph_steps"] == 2


@pytest.mark.gpu
def test_one_graph_serves_any_mix_of_adapters(make_engine, tmp_path):
    model = tiny.model("llama", num_hidden_layers=1, max_position_embeddings=64)
    engine = make_engine(copy.deepcopy(model).double(), dtype="float32", backend="triton")  # with merged projections
    models = {
        None: model,
        "a": adapt(model, tmp_path / "a"),
        "b": adapt(model, tmp_path / "b", 2, r=2, target_modules=["v_proj"]),
    }
    for name in "ab":
        engine.load_adapter(name, tmp_path / name)
    for token, names in enumerate([("a", "b"), ("b", None), ("b", "a")], 1):
        for name, result in zip(names, engine.generate_batch([[token]] * 2, 1, adapter=names), strict=True):
            tiny.assert_as_hf(result, models[name], [token], 1)
    assert engine.paged_stats()["graph_steps"] == 2


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"init_lora_weights": "pissa"}, "pissa"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_what_is_not_plain_lora_is_refused_by_name(settings, cause, engine, llama, tmp_path):
    adapt(llama, tmp_path, **settings)
    with pytest.raises(ValueError, match=cause):
        engine.load_adapter("a", tmp_path)


def test_a_bad_adapter_leaves_the_old_one(two, engine, tmp_path):
    engine.load_adapter("a", two[0][0])
    adapt(tiny.model("llama", hidden_size=32), tmp_path)
    with pytest.raises(ValueError, match="for another model"):
        engine.load_adapter("a", tmp_path)
    (tmp_path / "adapter_model.safetensors").write_bytes(b"junk")
    with pytest.raises(ValueError, match="damaged"):
        engine.load_adapter("a", tmp_path)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "IA3"}))
    with pytest.raises(ValueError, match="only LoRA"):
        engine.load_adapter("a", tmp_path)
    tiny.assert_as_hf(engine.generate(PROMPT, 3, adapter="a"), two[0][1], PROMPT, 3)


def test_an_adapter_from_before_peft_018_under_a_tilde(two, engine, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    file = shutil.copytree(two[0][0], tmp_path / "old") / "adapter_config.json"
    settings = json.loads(file.read_text())
    kept = "peft_type", "r", "lora_alpha", "lora_dropout", "target_modules", "bias", "fan_in_fan_out"
    file.write_text(json.dumps({name: settings[name] for name in kept}))
    engine.load_adapter("old", "~/old")
    tiny.assert_as_hf(engine.generate(PROMPT, 3, adapter="old"), two[0][1], PROMPT, 3)
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        engine.load_adapter("old", "~/absent")


def test_a_config_saved_by_notepad(two, make_engine, tmp_path):
    folder, merged = two[0]
    file = shutil.copytree(folder, tmp_path / "edited") / "adapter_config.json"
    file.write_text(file.read_text() + "\n\n", "utf-8-sig", newline="\r\n")
    engine = make_engine()
    engine.load_adapter("one", file.parent)
    tiny.assert_as_hf(engine.generate(PROMPT, 6, adapter="one"), merged, PROMPT, 6)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.encode("utf-16"), "must be UTF-8"),
        (lambda text: b"", "is empty"),
        (lambda text: text[:-1].encode(), "not valid JSON at line"),
        (lambda text: b"[]", 'no "peft_type"'),
        (lambda text: text.replace('"LORA"', '"lora"').encode(), 'no "peft_type"'),
        (lambda text: text.replace('"r": 4', '"r": "4"').encode(), "must be a whole number"),
        (lambda text: text.replace('"use_rslora": false', '"use_rslora": "false"').encode(), "must be one of"),
        (lambda text: text.replace('"task_type": null', '"task_type": "chat"').encode(), "Mend it"),
    ],
)
def test_a_wrong_config_is_refused_by_its_name(edit, message, two, make_engine, tmp_path):
    file = shutil.copytree(two[0][0], tmp_path / "edited") / "adapter_config.json"
    file.write_bytes(edit(file.read_text()))
    with pytest.raises(ValueError, match=f"adapter_config.json.*{message}"):
        make_engine().load_adapter("one", file.parent)


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_a_missing_file_is_named(name, two, make_engine, tmp_path):
    (shutil.copytree(two[0][0], tmp_path / "partial") / name).unlink()
    with pytest.raises(ValueError, match=f"has no {name}"):
        make_engine().load_adapter("one", tmp_path / "partial")
