"""The model types that load by default."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These also work with 4-bit weights, tensor parallelism and `install_flash_attention`, as far as each has limits.
PLAIN = _names("""
    gemma gemma2 gemma3_text granite internlm2 internlm3 llama mistral mixtral olmo2 phi phi3 qwen2 qwen3 qwen3_moe
    smollm3 stablelm
""")

# The tests hold these to transformers, in the forms that their real checkpoints have.
TESTED = PLAIN | _names("""
    cohere2 deepseek_v2 gemma3 gemma3n gemma3n_text gemma4 gemma4_text gemma4_unified gemma4_unified_text glm4_moe
    glm4_moe_lite gpt_oss llama4 llama4_text ministral3 mistral3 muse_glimmer muse_glimmer_text olmo3 qwen2_5_vl
    qwen2_5_vl_text qwen3_vl qwen3_vl_text
""")

# `python -m bench sweep` has found these right, in their default forms. Each model also gets a trial at load.
SWEPT = _names("""
""")
