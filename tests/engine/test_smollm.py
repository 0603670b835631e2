"""A real model in a real chat."""

import itertools
import shutil
import subprocess

import pytest
import torch
import transformers

from bench.llama_cpp import write_gguf
from kvboost_triton import KVBoost
from kvboost_triton.cli.scenarios import NOTES
from tests.support import families, tiny
from tests.support.main_job import assert_main_job


def chat(engine, model, messages, questions, length):
    results = []
    for question in questions:
        messages = [*messages, {"role": "user", "content": question}]
        prompt = engine.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        results.append(engine.generate(messages, length))
        tiny.assert_as_hf(results[-1], model, prompt, length)
        messages.append({"role": "assistant", "content": results[-1].output_text})
    for earlier, later in itertools.pairwise(results):
        assert later.cached_tokens == earlier.prompt_tokens + earlier.generated_tokens - 1


def test_a_chat_reuses_its_history(smol, make_engine):
    chat(make_engine(*smol), smol[0], [], ["What is the capital of France?", "And of Italy?", "Which is older?"], 12)


@pytest.mark.skipif(tiny.DEVICE.type != "cuda", reason="it needs a GPU")
def test_the_main_job_on_the_tuned_path(smol):
    assert_main_job(tiny.SMOL, smol[0], NOTES[0])


def test_a_batch_of_unequal_prompts(smol, make_engine):
    model, tokenizer = smol
    prompts = ["Once upon a time, in a village by the sea, there", "def fibonacci(n):", "Once upon a time, in a city"]
    engine = make_engine(*smol)
    for _ in range(2):
        results = engine.generate_batch(prompts, [8, 12, 4])
        for prompt, result in zip(prompts, results, strict=True):
            tiny.assert_as_hf(result, model, tokenizer.encode(prompt), result.generated_tokens)
            assert result.output_text == tokenizer.decode(result.output_token_ids)
    assert all(result.cached_tokens == result.prompt_tokens - 1 for result in results)


@pytest.mark.parametrize("stop", ["ive, si", ["never", "ive, si"]])
def test_a_stop_string_that_spans_tokens(stop, smol, make_engine):
    generation = make_engine(*smol).submit("Counting: one, two, three,", 20, stop=stop)
    assert "".join(generation) == " four, f"
    result = generation.result()
    assert (result.output_text, result.finish_reason, result.generated_tokens) == (" four, f", "stop", 5)


@pytest.mark.parametrize("form", ["Q4_K_M", "FP8"])
@torch.no_grad()
def test_quantised_it_answers_as_transformers_reads_the_same_file(form, smol, tmp_path):
    model, tokenizer = smol
    program = shutil.which("llama-quantize")
    if form != "FP8" and not program:
        pytest.skip("needs llama-quantize")
    if form == "FP8":
        quantisers = pytest.importorskip("tests.support.quantisers")
        theirs = quantisers.save(model, tmp_path, "FP8 by channel")
        path = tmp_path
    else:
        write_gguf(tmp_path / "plain.gguf", model, tokenizer)
        subprocess.run([program, tmp_path / "plain.gguf", path := tmp_path / "small.gguf", form], check=True)
        unpacked = {"quantization_config": transformers.GgufConfig(dequantize=True), "dtype": torch.float32}
        theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, **unpacked)
    with KVBoost.from_pretrained(path, dtype="float32", num_blocks=16) as engine:
        prompt = tokenizer.encode("Three rivers in Europe are")
        families.assert_as_hf(engine.generate(prompt, 3), theirs, prompt)
