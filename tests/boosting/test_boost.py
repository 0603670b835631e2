"""A model's own generate() and pipelines, on the engine."""

import copy
import warnings

import pytest
import torch
import transformers

from bench.inside import Inside
from kvboost_triton import SpeculativeConfig, boost
from tests.support import families, tiny

TOKENIZER = copy.deepcopy(tiny.TOKENIZER)
TOKENIZER.pad_token = "<s>"
TOKENIZER.padding_side = "left"
BATCH = TOKENIZER(["A short one.", "And a rather longer prompt, after it."], padding=True, return_tensors="pt").to(
    tiny.DEVICE
)


class Seen(transformers.generation.BaseStreamer):
    def __init__(self):
        self.events = []

    def put(self, value):
        self.events.append(value.tolist())

    def end(self):
        self.events.append("end")


class EachRowItsOwn(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores.scatter(1, input_ids[:, :1] % 200 + torch.arange(len(scores), device=scores.device)[:, None], 4.0)


class FirstRowSoon(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **others):
        return (torch.arange(len(input_ids), device=input_ids.device) == 0) & (input_ids.shape[1] >= 40)


@pytest.fixture
def model():
    return tiny.model("llama")


@pytest.fixture
def engine(model):
    with boost(model, TOKENIZER, chunk_size=16, num_blocks=64) as made:
        yield made


def test_narrow_ids_come_back_wide(model, engine):
    ids = BATCH.input_ids[1:].int()
    ours = model.generate(ids, max_new_tokens=2)
    theirs = type(model).generate(model, ids, max_new_tokens=2)
    torch.testing.assert_close(ours, theirs)


def cases(answer):
    """`answer` is the first row's, so that it can be made to end."""
    ends = {"eos_token_id": [answer[3], 258], "pad_token_id": 256}
    return {
        "greedy": {},
        "ends": ends,
        "least": {**ends, "min_new_tokens": 6},
        "penalty": {"repetition_penalty": 1.7},
        "config": {"generation_config": transformers.GenerationConfig(**ends, repetition_penalty=1.2)},
        "criteria": {
            **ends,
            "eos_token_id": 258,
            "stopping_criteria": transformers.StoppingCriteriaList([FirstRowSoon()]),
        },
        "criteria with no end": {"stopping_criteria": transformers.StoppingCriteriaList([FirstRowSoon()])},
        "strings": {
            **ends,
            "eos_token_id": 258,
            "stop_strings": list("abcdefghijklmnopqrstuvwxyz"),
            "tokenizer": TOKENIZER,
        },
        "processor": {"logits_processor": transformers.LogitsProcessorList([EachRowItsOwn()]), **ends},
        "suppressed": {"suppress_tokens": [answer[1], 999], "begin_suppress_tokens": [answer[0]]},
        "n-grams": {"no_repeat_ngram_size": 1},
        "several": {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
        "typical": {"do_sample": True, "typical_p": 0.8, "num_return_sequences": 2},
    }


@pytest.mark.parametrize("name", cases([0] * 4))
def test_it_returns_and_streams_what_transformers_does(name, model, engine, llama):
    options = cases(llama.generate(**BATCH, max_new_tokens=4)[0, -4:].tolist())[name]
    outcomes = []
    for one in llama, model:
        torch.manual_seed(0)
        outcomes.append(
            (one.generate(**BATCH, max_new_tokens=10, streamer=(seen := Seen()), **options).tolist(), seen.events)
        )
    assert outcomes[0] == outcomes[1]
    assert engine.cache_stats()["computed_tokens"] >= 49
    assert engine.cache_stats()["prompt_tokens"] == 49 * options.get("num_return_sequences", 1)  # a request a row
    tiny.assert_idle(engine)


def test_scores_and_logits(model, engine, llama):
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "repetition_penalty": 1.3}
    theirs, ours = (one.generate(**BATCH, **options, output_scores=True, output_logits=True) for one in (llama, model))
    for name in "sequences", "scores", "logits":
        torch.testing.assert_close(ours[name], theirs[name], atol=2e-4, rtol=0)
    assert engine.cache_stats()["computed_tokens"] == 49 + 2 * 3
    assert torch.equal(model.generate(**BATCH, **options).sequences, theirs.sequences)


def test_a_pipeline_reuses_its_chat_and_a_seed_repeats(model, engine, llama):
    chat = [{"role": "user", "content": "Name three rivers in Europe."}]
    options = {"max_new_tokens": 5, "do_sample": False}
    theirs, ours = (transformers.pipeline("text-generation", one, tokenizer=TOKENIZER) for one in (llama, model))
    assert ours(chat, **options) == ours(chat, **options) == theirs(chat, **options)
    assert engine.cache_stats()["cached_tokens"] > 40
    sampled = [
        torch.manual_seed(seed) and model.generate(**BATCH, do_sample=True, max_new_tokens=8).tolist()
        for seed in (1, 1, 2)
    ]
    assert sampled[0] == sampled[1] != sampled[2]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"attention_mask": BATCH["attention_mask"].flip(1)}, "padding on the right"),
        ({"output_hidden_states": True}, "output_hidden_states"),
    ],
)
def test_what_the_engine_cannot_do_goes_to_transformers_with_one_warning(options, cause, model, engine, llama):
    arguments = {**BATCH, "max_new_tokens": 3, **options}
    with pytest.warns(UserWarning, match=cause) as warned:
        for _ in range(2):
            assert torch.equal(model.generate(**arguments), llama.generate(**arguments))
    assert (sum(cause in str(one.message) for one in warned), engine.cache_stats()["computed_tokens"]) == (1, 0)


def test_an_image_goes_to_transformers_and_text_to_the_engine():
    model = families.model("gemma3")
    ids = torch.tensor([[5, *[families.IMAGE] * 4, 6]], device=tiny.DEVICE)
    picture = {"input_ids": ids, "pixel_values": torch.ones(1, 3, 28, 28, device=tiny.DEVICE), "max_new_tokens": 3}
    text = {"input_ids": ids[:, ::5], "token_type_ids": 0 * ids[:, ::5], "max_new_tokens": 3}
    expected = [model.generate(**inputs).tolist() for inputs in (picture, text)]
    with boost(model, TOKENIZER, num_blocks=16) as engine, pytest.warns(UserWarning, match="does not take"):
        assert [model.generate(**inputs).tolist() for inputs in (picture, text)] == expected
        assert engine.cache_stats()["prompt_tokens"] == 2


def test_closing_restores_the_model(model, engine):
    boosted = model.generate(**BATCH, max_new_tokens=3)
    engine.close()
    assert "generate" not in vars(model) and type(model) is transformers.LlamaForCausalLM
    assert torch.equal(model.generate(**BATCH, max_new_tokens=3), boosted)


def test_a_hook_that_comes_later_is_obeyed(model, engine):
    model.lm_head.register_forward_hook(
        lambda module, args, out: out.index_fill(-1, BATCH.input_ids.new_tensor([7]), 99)
    )
    with pytest.warns(UserWarning, match="a forward hook on lm_head"):
        assert model.generate(**BATCH, max_new_tokens=2)[:, -2:].tolist() == [[7, 7]] * 2


def test_a_copy_runs_its_own_weights(model, engine):
    other = copy.deepcopy(model)
    other.lm_head.weight.data.zero_()
    assert other.generate(**BATCH, max_new_tokens=1)[:, -1].tolist() == [0, 0]
    assert engine.cache_stats()["prompt_tokens"] == 0


def test_a_cut_at_the_context_length_is_a_warning(model):
    with boost(model, TOKENIZER, context_length=48, num_blocks=16), pytest.warns(UserWarning, match="cut at.* 48"):
        model.generate(**BATCH, max_new_tokens=30)


SCORED = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_scores": True, "no_repeat_ngram_size": 2}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        pytest.param("llama", {}, marks=pytest.mark.gpu_path),
        ("llama", {"max_batch_size": 1}),
        ("llama", {"num_blocks": 3}),
        ("llama", {"speculative_config": SpeculativeConfig()}),
        ("gemma3_text", {}),
        ("qwen3_5", {}),
        ("qwen3_5", {"max_batch_size": 1}),
    ],
)
def test_rows_that_pause_for_the_processors_never_block_each_other(kind, options):
    model = families.model(kind) if kind == "qwen3_5" else tiny.model(kind)
    theirs = model.generate(**BATCH, **SCORED)
    with boost(model, TOKENIZER, **{"chunk_size": 16, "num_blocks": 64, **options}) as engine:
        ours = model.generate(**BATCH, **SCORED)
        assert engine.cache_stats()["prompt_tokens"] == 49
        assert (engine.paged_stats()["preemptions"] > 0) == bool(options.keys() & {"max_batch_size", "num_blocks"})
        tiny.assert_idle(engine)
    torch.testing.assert_close((ours.sequences, ours.scores), (theirs.sequences, theirs.scores), atol=2e-4, rtol=0)


def test_a_processor_may_use_the_engine_and_may_fail(model, llama):
    def asking(ids, scores):
        tiny.assert_as_hf(engine.generate([1, 2], 2), llama, [1, 2], 2)
        return scores if ids.shape[1] < BATCH.input_ids.shape[1] + 2 else 1 / 0

    with boost(model, TOKENIZER, num_blocks=16, max_batch_size=2) as engine:
        with pytest.raises(ZeroDivisionError):
            model.generate(**BATCH, max_new_tokens=5, logits_processor=[asking])
        tiny.assert_idle(engine)


def test_scores_end_at_the_context_length(model):
    with boost(model, TOKENIZER, context_length=40, num_blocks=16), pytest.warns(UserWarning, match="cut at.* 40"):
        assert model.generate(**BATCH, **SCORED).sequences.shape[1] == 41


def test_suppressed_tokens_run_on_the_sampling_kernel(model, engine):
    model.generation_config.suppress_tokens = tiny.hf_generate(model, [1, 2], 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(type(Inside(engine).scheduler), "resume")
        assert tiny.hf_generate(model, [1, 2], 3)[0] not in model.generation_config.suppress_tokens


def plain(model, **options):
    """What transformers alone generates."""
    return type(model).generate(model, **BATCH, max_new_tokens=4, **options).tolist()


def on_engine(caller, engine, **options):
    answer = caller.generate(**BATCH, max_new_tokens=4, **options).tolist()
    assert engine.cache_stats()["prompt_tokens"] >= 49
    return answer


def lora(**settings):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    return peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM", **settings)


@pytest.mark.parametrize("kind", [pytest.param("llama", marks=pytest.mark.gpu_path), "deepseek_v2", "qwen3_5"])
def test_a_model_with_an_adapter(kind):
    model = tiny.model(kind) if kind == "llama" else families.model(kind)
    peft = pytest.importorskip("peft")
    without = plain(model)
    names = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear and "layers" in name]
    names = [name for name in names if "kv_b_proj" not in name]  # which the engine folds into the queries
    model.add_adapter(peft.LoraConfig(r=4, target_modules=names, init_lora_weights=False))
    with boost(model, TOKENIZER, num_blocks=16) as engine:
        assert on_engine(model, engine) == plain(model) != without
        model.disable_adapters()
        assert on_engine(model, engine) == without


@pytest.mark.parametrize("boosts_first", [False, True])
def test_a_peft_model(boosts_first, model):
    without = plain(model)
    config = lora()
    engine = boost(model, TOKENIZER, num_blocks=16) if boosts_first else None
    adapted = pytest.importorskip("peft").get_peft_model(model, config).eval()
    with engine or boost(adapted, TOKENIZER, num_blocks=16) as engine:
        assert on_engine(adapted, engine) == plain(model) != without
        with adapted.disable_adapter():
            assert on_engine(adapted, engine) == without
        with pytest.warns(UserWarning, match="forward hook"):
            mixed = adapted.generate(**BATCH, max_new_tokens=4, adapter_names=["__base__", "default"]).tolist()
        assert mixed == [without[0], plain(model)[1]]


def test_virtual_tokens_run_on_transformers(model):
    peft = pytest.importorskip("peft")
    tuned = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)).eval()
    with warnings.catch_warnings(action="ignore"):
        expected = tuned.generate(**BATCH, max_new_tokens=4).tolist()
    with boost(tuned, TOKENIZER, num_blocks=16), pytest.warns(UserWarning) as warned:
        assert tuned.generate(**BATCH, max_new_tokens=4).tolist() == expected != plain(model)
    assert any("replaced prepare_inputs_for_generation" in str(one.message) for one in warned)


@pytest.mark.parametrize("part", ["model", "in place", "forward", "layer"])
def test_a_compiled_model(part, model, llama):
    caller = torch.compile(model) if part == "model" else model
    if part == "in place":
        model.compile()
    elif part == "forward":
        model.forward = torch.compile(model.forward)
    elif part == "layer":
        model.model.layers[0] = torch.compile(model.model.layers[0])
    with boost(caller, TOKENIZER, num_blocks=16) as engine:
        assert on_engine(caller, engine) == plain(llama)


def test_a_pipeline_as_the_argument(model, llama):
    theirs, ours = (transformers.pipeline("text-generation", one, tokenizer=TOKENIZER) for one in (llama, model))
    with boost(ours, num_blocks=16) as engine:
        assert ours("Hello", max_new_tokens=3, do_sample=False) == theirs("Hello", max_new_tokens=3, do_sample=False)
        assert engine.cache_stats()["prompt_tokens"] == engine.generate("Hello", 1).prompt_tokens == 5


def test_a_processor_as_the_tokenizer(model, llama):
    class Processor(transformers.ProcessorMixin):
        def __init__(self, tokenizer, chat_template=None):
            super().__init__(tokenizer, chat_template=chat_template)

    (tokenizer := copy.deepcopy(TOKENIZER)).chat_template = None
    with boost(model, Processor(tokenizer, "{{ messages[0].content }}!"), num_blocks=16) as engine:
        assert on_engine(model, engine) == plain(llama)
        assert engine.generate([{"role": "user", "content": "Hi"}], 1).prompt_tokens == 3
    assert tokenizer.chat_template is None


@pytest.mark.parametrize("saved", ["both", "model", "nothing"])
def test_no_tokenizer(saved, model, llama, tmp_path):
    if saved != "nothing":
        tiny.saved(model, tmp_path) if saved == "both" else model.save_pretrained(tmp_path)
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(tiny.DEVICE)
    with boost(model, num_blocks=16) as engine:
        assert on_engine(model, engine) == plain(llama)
        if saved == "both":
            assert engine.generate("Hello", 1).prompt_tokens == 5
            return
        for prompt in "Hello", [{"role": "user", "content": "Hello"}]:
            with pytest.raises(ValueError, match="tokenizer"):
                engine.generate(prompt, 1)


def test_boosting_twice_replaces_the_engine(model, engine, llama):
    with pytest.raises(ValueError, match="num_blocks"):
        boost(model, TOKENIZER, num_blocks=0)
    assert engine.alive
    with boost(model, TOKENIZER, num_blocks=16) as second:
        assert not engine.alive
        engine.close()
        assert on_engine(model, second) == plain(llama)
    assert "generate" not in vars(model)


def test_a_generate_that_had_been_replaced_is_kept(model):
    model.generate = replaced = lambda **_: "its own"
    with boost(model, TOKENIZER, num_blocks=16), pytest.warns(UserWarning, match="generate had been replaced"):
        assert model.generate(**BATCH) == "its own"
    assert model.generate is replaced


def test_a_model_that_the_engine_cannot_run_for_a_while(model, engine, llama):
    with pytest.warns(UserWarning, match="dtype must be"):
        assert model.double().generate(**BATCH, max_new_tokens=4).tolist() == plain(model)
    assert on_engine(model.float(), engine) == plain(llama)


@pytest.mark.parametrize("method", ["embedding", "tokens", "norms", "mixed"])
def test_other_kinds_of_peft(method, model):
    peft = pytest.importorskip("peft")
    config = {
        "embedding": peft.LoraConfig(target_modules=["embed_tokens"], init_lora_weights=False),
        "tokens": peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[1], init_lora_weights=False),
        "norms": peft.LNTuningConfig(target_modules=["input_layernorm"]),
        "mixed": lora(),
    }[method]
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(model, config, mixed=method == "mixed").eval()
    with boost(adapted, TOKENIZER, num_blocks=16) as engine:
        assert on_engine(adapted, engine) == plain(model)


def test_a_model_for_which_no_engine_can_be_built_yet(model, llama):
    model.model.layers[0].self_attn.forward = lambda hidden_states, **_: (hidden_states, None)
    with boost(model.double(), TOKENIZER, num_blocks=16) as engine:
        with pytest.warns(UserWarning, match="run on transformers"):
            assert model.generate(**BATCH, max_new_tokens=4).tolist() == plain(model)
        del model.model.layers[0].self_attn.forward
        assert on_engine(model.float(), engine) == plain(llama)


def test_mixed_precision_training_leaves_a_model_on_the_engine(model, engine, llama):
    accelerate = pytest.importorskip("accelerate")
    try:
        accelerate.Accelerator(cpu=tiny.DEVICE.type == "cpu", mixed_precision="bf16").prepare(model)
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    assert "forward" in vars(model)
    assert on_engine(model, engine) == plain(llama)


def test_a_call_that_waits_for_its_processors_outlasts_a_change_of_the_model(model, engine, llama):
    def changing(ids, scores):
        if ids.shape[1] == BATCH.input_ids.shape[1] + 1:
            head = model.lm_head.weight
            model.lm_head.weight = torch.nn.Parameter(-head.detach())
            assert model.generate(**BATCH, max_new_tokens=4).tolist() == plain(model) != plain(llama)
            model.lm_head.weight = head
        return scores

    assert model.generate(**BATCH, max_new_tokens=4, logits_processor=[changing]).tolist() == plain(llama)
