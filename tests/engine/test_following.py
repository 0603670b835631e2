"""An engine follows what its caller does to the model, and stores nothing under an identity that is not true."""

import copy
import functools
import gc
import sys
import threading
import types
import warnings
import weakref

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from bench.inside import Inside
from kvboost_triton import KVBoost, StreamingConfig, boost
from kvboost_triton.hf import hooks, module_tree
from kvboost_triton.loading import departures, watch
from tests.support import families, model_changes, tiny
from tests.support.examples import examples

PROMPT = tiny.tokens(40)
SMALL = {"chunk_size": 16, "num_blocks": 16}
ON_THE_GPU_PATH = model_changes.write_through_data, model_changes.new_data
CHANGES = [pytest.param(one, marks=[pytest.mark.gpu_path] * (one in ON_THE_GPU_PATH)) for one in model_changes.ALL]


@pytest.fixture(autouse=True)
def _sure_hits(sure_hits):
    """A missed storage deadline would warn, and so fail the run."""


@pytest.fixture
def model():
    return tiny.model("llama")


def assert_follows(engine, model, cached=(0, 39), **options):
    for count in cached:
        tiny.assert_as_hf(result := engine.generate(PROMPT, 3, **options), model, PROMPT, 3)
        assert result.cached_tokens == count


@pytest.mark.parametrize("change", CHANGES)
def test_the_engine_follows_a_change(change, model, llama):
    with KVBoost(model, tiny.TOKENIZER, **SMALL) as engine:
        assert_follows(engine, model)
        runner = Inside(engine).runner
        change(model)
        assert not torch.allclose(tiny.hf_logits(model, PROMPT), tiny.hf_logits(llama, PROMPT), atol=1e-3)
        assert_follows(engine, model)
        assert (Inside(engine).runner is runner) == (change in model_changes.OF_VALUES)


@pytest.mark.parametrize("kind", ["deepseek_v2", "gpt_oss", "qwen3_5", "nemotron_h", "gemma3"])
def test_nothing_is_derived_from_old_weights(kind):
    model = families.model(kind)
    with KVBoost(model, tiny.TOKENIZER, chunk_size=16, num_blocks=64) as engine:
        engine.generate(PROMPT, 3)
        runner = Inside(engine).runner
        for weight in model.get_decoder().parameters():
            weight.data.add_(0.02 * torch.randn_like(weight))
        assert_follows(engine, model, [0])
        assert Inside(engine).runner is runner


@pytest.mark.parametrize("options", [{"streaming_config": StreamingConfig(keep_first_k=1)}, {"dtype": "float32"}])
def test_copies_of_the_weights_are_made_again(options, model):
    model = model.double() if "dtype" in options else model
    with KVBoost(model, tiny.TOKENIZER, **SMALL, **options) as engine:
        engine.generate(PROMPT, 1)
        with torch.no_grad():
            for weight in model.parameters():
                weight.mul_(1.1)
        assert_follows(engine, model)


def test_using_the_model_is_no_change(model):
    with KVBoost(model, tiny.TOKENIZER, **SMALL) as engine:
        engine.warm(PROMPT)
        ids = torch.tensor([PROMPT], device=tiny.DEVICE)
        model.train().gradient_checkpointing_enable()
        model.config.use_cache = False
        model(ids, labels=ids, output_hidden_states=True).loss.backward()
        model.eval().requires_grad_(False).to(tiny.DEVICE)
        model.config.use_cache = True
        assert_follows(engine, model, [39])


def test_engines_on_one_model_leave_it_and_each_other_alone(model, tmp_path):
    with KVBoost(model, tiny.TOKENIZER, disk_cache_dir=tmp_path, **SMALL) as first:
        runner = Inside(first).runner
        first.warm(PROMPT)
        KVBoost(model, tiny.TOKENIZER, **SMALL).close()
        first.flush()
        assert_follows(first, model, [39])
        assert Inside(first).runner is runner
    assert all(weight.untyped_storage().resizable() for weight in model.parameters())


@pytest.mark.parametrize("how", ["dropped", "meta"])
def test_the_original_can_be_freed_where_the_engine_has_a_copy(how, llama):
    model = copy.deepcopy(llama).double()
    weight = weakref.ref(model.lm_head.weight.untyped_storage())
    with KVBoost(model, tiny.TOKENIZER, dtype="float32", **SMALL) as engine:
        engine.warm(PROMPT)
        model = model.to("meta") if how == "meta" else None
        gc.collect()
        assert weight() is None
        assert_follows(engine, llama, [39])


def test_a_failed_build_is_tried_again_with_the_adapters(model, tmp_path):
    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(r=2, init_lora_weights=False))
    adapted.save_pretrained(tmp_path)
    with KVBoost(model, tiny.TOKENIZER, **SMALL) as engine:
        engine.load_adapter("one", tmp_path)
        model.double()
        with pytest.raises(ValueError, match="dtype must be"):
            engine.generate(PROMPT, 1)
        with pytest.raises(RuntimeError, match="could not be built"):
            engine.cache_stats()
        assert engine.alive
        model.float()
        assert_follows(engine, adapted.merge_and_unload(), adapter="one")
    assert not engine.alive


def test_a_request_under_way_ends_before_the_engine_is_built_again(model, llama):
    with KVBoost(model, tiny.TOKENIZER, **SMALL) as engine:
        with tiny.paused(engine, 1) as reached:
            running = engine.submit(PROMPT, 5)
            assert reached()
            model_changes.new_head(model)
            results = []
            (other := threading.Thread(target=lambda: results.append(engine.generate(PROMPT, 3)))).start()
            other.join(0.2)
            assert engine.alive and not results
        other.join()
        tiny.assert_as_hf(running.result(), llama, PROMPT, 5)
        tiny.assert_as_hf(results[0], model, PROMPT, 3)


@pytest.mark.parametrize("streams", [False, True])
def test_a_write_in_the_middle_of_a_request_is_followed_or_is_an_error(streams, model):
    options = {"streaming_config": StreamingConfig(keep_first_k=1) if streams else None, "prefill_chunk_size": 16}
    with KVBoost(model, tiny.TOKENIZER, **SMALL, **options) as engine:
        with tiny.paused(engine, 0) as reached, torch.no_grad():
            running = engine.submit(PROMPT, 3)
            assert reached()
            model.model.layers[0].input_layernorm.weight.mul_(2)
        if streams:
            with pytest.raises(RuntimeError, match="weights have changed"):
                running.result()
        else:
            tiny.assert_as_hf(running.result(), model, PROMPT, 3)
        assert_follows(engine, model)


def test_a_changed_generation_config_keeps_the_cache(model):
    with KVBoost(model, tiny.TOKENIZER, **SMALL) as engine:
        model.generation_config.suppress_tokens = []
        first = engine.generate(PROMPT, 1).output_token_ids
        model.generation_config.suppress_tokens += first
        assert_follows(engine, model, [39])


def test_an_engine_that_owns_its_weights_makes_no_check(llama, tmp_path, monkeypatch):
    monkeypatch.delattr(watch, "outline")
    with KVBoost.from_pretrained(tiny.saved(llama, tmp_path), dtype="float32", **SMALL) as engine:
        assert_follows(engine, llama)


def replaced_forward(model):
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda x: -type(mlp).forward(mlp, x)
    return types.SimpleNamespace(remove=lambda: delattr(mlp, "forward"))


def global_hook(model):
    return torch.nn.modules.module.register_module_forward_hook(
        lambda module, inputs, output: -output if module is model.lm_head else None
    )


def patched(holder, name, value):
    usual = getattr(holder, name)
    setattr(holder, name, value)
    return types.SimpleNamespace(remove=lambda: setattr(holder, name, usual))


def own_module(model):
    class Negated(torch.nn.SiLU):
        def forward(self, x):
            return -super().forward(x)

    return patched(model.model.layers[0].mlp, "act_fn", Negated())


def patched_class(model):
    kind = type(model.model.layers[0].mlp)
    first = model.model.layers[0].mlp
    usual = kind.forward
    return patched(kind, "forward", functools.wraps(usual)(lambda self, x: usual(self, x) * (-1) ** (self is first)))


def patched_function(model):
    file = sys.modules[type(model).__module__]
    return patched(file, "rotate_half", lambda x: x.flip(-1))


def own_attention(model):
    usual = transformers.AttentionInterface()["sdpa"]
    transformers.AttentionInterface.register("sharper", lambda one, q, *rest, **more: usual(one, -q, *rest, **more))
    return patched(model.config, "_attn_implementation", "sharper")


def disguised_hook(model):
    mlp = model.model.layers[0].mlp
    return mlp.register_forward_hook(functools.wraps(type(mlp).forward)(lambda module, inputs, output: -output))


FOREIGN = disguised_hook, replaced_forward, global_hook, own_module, patched_class, patched_function, own_attention


@pytest.mark.parametrize("attach", [model_changes.steering_hook, *FOREIGN])
@pytest.mark.parametrize("before_the_engine", [False, True])
def test_a_model_with_foreign_hooks_runs_on_transformers(attach, before_the_engine, model, llama, tmp_path):
    usual = tiny.hf_generate(llama, PROMPT, 3)
    handle = attach(model) if before_the_engine else None
    with warnings.catch_warnings(action="ignore"):
        engine = KVBoost(model, tiny.TOKENIZER, disk_cache_dir=tmp_path, **SMALL)
    with engine:
        handle = handle or attach(model)
        try:
            with pytest.warns(UserWarning, match="runs on transformers") as warned:
                assert_follows(engine, model, [0, 0])
            assert tiny.hf_generate(model, PROMPT, 3) != usual
        finally:
            handle.remove()
        assert len(warned) == 1
        assert_follows(engine, llama)


@pytest.mark.filterwarnings("ignore:.*runs on transformers")
@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
def test_requests_keep_their_options_on_transformers(kind):
    model = tiny.model(kind) if kind == "llama" else families.model(kind)
    options = {"do_sample": True, "seed": 1, "logprobs": 2, "prompt_logprobs": 1, "repetition_penalty": 1.2}
    with KVBoost(model, tiny.TOKENIZER, **SMALL) as engine:
        expected = engine.generate_batch([PROMPT, [5]], [6, 0], **options)
        model.lm_head.register_forward_hook(lambda *_: None)
        for ours, theirs in zip(engine.generate_batch([PROMPT, [5]], [6, 0], **options), expected, strict=True):
            assert (ours.output_token_ids, ours.finish_reason) == (theirs.output_token_ids, theirs.finish_reason)
            scores = [[one.logprob for one in side.logprobs + side.prompt_logprobs[1:]] for side in (ours, theirs)]
            assert scores[0] == pytest.approx(scores[1], abs=1e-3)
        (endless := engine.submit(PROMPT, 2000)).cancel()
        assert endless.result().finish_reason == "cancelled"
        endless = engine.submit(PROMPT, 2000)
    assert endless.result().finish_reason == "cancelled"


@pytest.mark.parametrize("change", [*model_changes.ALL, model_changes.steering_hook])
@pytest.mark.parametrize("before_the_engine", [False, True])
def test_a_changed_model_stores_nothing_for_the_untouched_one(change, before_the_engine, model, llama, tmp_path):
    start = functools.partial(KVBoost, tokenizer=tiny.TOKENIZER, disk_cache_dir=tmp_path, **SMALL)
    if before_the_engine:
        change(model)
    with start(model) as engine, warnings.catch_warnings(action="ignore"):
        if not before_the_engine:
            change(model)
        engine.generate(PROMPT, 3)
    with warnings.catch_warnings(action="ignore"):
        with start(llama) as engine:
            assert_follows(engine, llama, [0])
        with start(model) as engine:
            assert_follows(engine, model, [0 if change is model_changes.steering_hook else 39])


@pytest.mark.gpu_path
def test_a_change_in_the_middle_of_a_request_stores_nothing(model, llama, tmp_path):
    start = functools.partial(KVBoost, tokenizer=tiny.TOKENIZER, disk_cache_dir=tmp_path, **SMALL)
    with start(model) as engine:
        with tiny.paused(engine, 0) as reached:
            running = engine.submit(PROMPT, 1)
            assert reached()
            model_changes.write_through_data(model)
        running.result()
        engine.flush()
        assert engine.cache_stats()["disk_chunks"] == 0
        model.load_state_dict(llama.state_dict())
        assert_follows(engine, llama)
    with start(llama) as engine:
        assert_follows(engine, llama, [39])


@pytest.mark.parametrize("change", ["half", "embed_scale"])
def test_buffers_that_no_checkpoint_holds_count_in_the_identity(change, tmp_path):
    """`half()` also rounds RoPE's frequencies, which loading in float16 does not."""
    folder = tiny.saved(model := tiny.model("gemma3_text"), tmp_path / "model")
    options = {"disk_cache_dir": tmp_path / "kv", "dtype": "float16" if change == "half" else "float32", **SMALL}
    model.half() if change == "half" else model.model.embed_tokens.embed_scale.mul_(0.5)
    for cached in 0, 39:
        with KVBoost(model, tiny.TOKENIZER, **options) as engine:
            assert engine.generate(PROMPT, 1).cached_tokens == cached
    with pytest.warns(UserWarning, match="other weights"), KVBoost.from_pretrained(folder, **options) as engine:
        assert engine.generate(PROMPT, 1).cached_tokens == 0


def test_a_config_that_no_longer_fits_its_layers_is_refused_until_it_does(monkeypatch):
    model = tiny.model("qwen2")
    with KVBoost(model, tiny.TOKENIZER, **SMALL) as engine:
        model.config.sliding_window = 4
        with pytest.raises(ValueError, match="sliding_window"):
            engine.generate(PROMPT, 1)
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="sliding_window"):
            patch.delattr("kvboost_triton.core.build.prepare")  # it does not try again
            engine.generate(PROMPT, 1)
        model.model.layers[0].self_attn.sliding_window = 4
        assert_follows(engine, model, [0])


def test_what_a_program_keeps_on_its_model_need_not_be_copyable(model):
    model.lock = threading.Lock()
    model.losses = [model.lm_head.weight.sum()]
    with KVBoost(model, tiny.TOKENIZER, **SMALL) as engine:
        assert_follows(engine, model)


@pytest.mark.parametrize(
    "kind", families.matrix([*tiny.ARCHITECTURES, *tiny.ROPE_TYPES, *families.ALL, *families.RECURRENT])
)
def test_an_untouched_model_keeps_its_identity(kind, tmp_path):
    model = tiny.model(kind) if kind in tiny.ARCHITECTURES | tiny.ROPE_TYPES else families.model(kind)
    model.save_pretrained(tmp_path)
    for one in model, type(model).from_pretrained(tmp_path).to(tiny.DEVICE):
        tiny.hf_generate(one, [1, 2, 3], 2)
        assert (departures.find(module_tree.clone(one)), hooks.foreign_hook(one)) == ({}, None)
        before = watch.outline(one).description
        tiny.hf_generate(one, [1, 2, 3, 4], 2)
        assert watch.outline(one).description == before


@pytest.mark.parametrize("form", ["owned", "the caller's", "GPTQ"])
def test_a_checkpoint_that_is_overwritten_changes_no_answer(form, llama, tmp_path):
    options = {"dtype": "float32", **SMALL}
    expected = llama
    if form == "GPTQ":
        pytest.importorskip("compressed_tensors")
        from tests.support import quantisers

        expected = quantisers.save(tiny.model("llama", intermediate_size=128), tmp_path, form)
    else:
        tiny.saved(llama, tmp_path)
    if form == "the caller's":
        engine = KVBoost(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), tiny.TOKENIZER, **options)
    else:
        engine = KVBoost.from_pretrained(tmp_path, **options)
    with engine, (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes((tmp_path / "model.safetensors").stat().st_size))
        file.flush()
        assert_follows(engine, expected)


DOCUMENTS = [tiny.tokens(48, seed) for seed in range(3)]
prompts = st.lists(st.sampled_from(DOCUMENTS), min_size=1, max_size=3).map(lambda parts: sum(parts, []))  # noqa: RUF017
requests = st.tuples(st.sampled_from(["engine", "boost", "scores"]), prompts)
others = st.sampled_from([*model_changes.ALL, "hook", "restart", "original"])


@examples(15)
@given(st.lists(requests | others, min_size=2, max_size=8), prompts, st.booleans())
def test_any_requests_and_changes_equal_transformers(tmp_path_factory, actions, last, stores):
    options = {"num_blocks": 32, "chunk_size": 16, "disk_cache_dir": tmp_path_factory.mktemp("kv") if stores else None}
    model = tiny.model("llama")
    hook = None

    def ask(route, prompt):
        ids = torch.tensor([prompt], device=tiny.DEVICE)
        settings = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 3, "return_dict_in_generate": True}
        theirs = type(model).generate(model, ids, output_scores=True, **settings)
        if route == "engine":
            result = engine.generate(prompt, 3)
            assert result.exact and prompt + result.output_token_ids == theirs.sequences[0].tolist()
            return result.cached_tokens
        ours = model.generate(ids, output_scores=route == "scores", **settings)
        assert torch.equal(ours.sequences, theirs.sequences)
        torch.testing.assert_close(ours.scores or theirs.scores, theirs.scores, atol=5e-4, rtol=0)

    with warnings.catch_warnings(action="ignore"):
        engine = boost(model, tiny.TOKENIZER, **options)
        try:
            for action in [("engine", last), *actions]:
                if action == "hook":
                    hook = hook.remove() if hook else model_changes.steering_hook(model)
                elif action in ("restart", "original"):
                    engine.close()
                    if action == "original":
                        model = tiny.model("llama")
                        hook = None
                    engine = boost(model, tiny.TOKENIZER, **options)
                elif callable(action):
                    action(model)
                else:
                    ask(*action)
            ask("scores", last)
            assert ask("engine", last) == (0 if hook else len(last) - 1)
        finally:
            engine.close()


def test_a_closed_engine_lets_go_of_the_callers_model():
    model = tiny.model("llama")
    engine = KVBoost(model, tiny.TOKENIZER, num_blocks=8)
    engine.generate([1, 2, 3], 2)
    engine.close()
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
