"""A real model of another family than Llama. It has norms on its queries and keys, and after each block."""

import torch
import transformers

from kvboost_triton import KVBoost
from tests.support import tiny

OLMO = "allenai/OLMo-2-0425-1B-Instruct"
CHAT = [{"role": "user", "content": "Name three rivers in Europe."}]
NEW_TOKENS = 6


@tiny.not_simulated("a billion weights take too long there")
def test_greedy_tokens_equal_transformers_cold_and_warm(download):
    download(OLMO, "model.safetensors")
    tokenizer = transformers.AutoTokenizer.from_pretrained(OLMO)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained(OLMO, dtype=torch.float32).to(tiny.DEVICE)
    expected = tiny.hf_generate(model, prompt, NEW_TOKENS)
    logits = tiny.hf_logits(model, prompt)
    del model  # so that only one copy of its 6 GB is held at a time

    with KVBoost.from_pretrained(OLMO, dtype="float32", num_blocks=16) as engine:
        for cached in 0, len(prompt) - 1:
            result = engine.generate(CHAT, NEW_TOKENS)
            assert result.exact
            assert result.cached_tokens == cached
            assert result.output_token_ids == expected
            torch.testing.assert_close(torch.from_numpy(result.first_token_logits), logits, atol=2e-4, rtol=0)
