"""Random blocks of each GGUF type. The gguf library can read all types, but writes only a few."""

import numpy as np

# Where each type's blocks have their fp16 factors, and what size of those makes weights of about 0.05.
FACTORS = {
    "Q4_0": {0: 1e-2},
    "Q4_1": {0: 1e-2, 2: -7e-2},
    "Q5_0": {0: 5e-3},
    "Q5_1": {0: 5e-3, 2: -8e-2},
    "Q8_0": {0: 7e-4},
    "Q2_K": {80: 4e-3, 82: 6e-3},
    "Q3_K": {108: 1e-3},
    "Q4_K": {0: 2e-4, 2: 15e-4},
    "Q5_K": {0: 1e-4, 2: 15e-4},
    "Q6_K": {208: 4e-5},
    "IQ4_NL": {0: 7e-4},
    "IQ4_XS": {0: 4e-5},
    "IQ3_S": {0: 3e-4},
    "IQ3_XXS": {0: 3e-4},
    "IQ2_S": {0: 1e-3},
    "IQ2_XS": {0: 1e-3},
    "IQ2_XXS": {0: 1e-3},
    "IQ1_S": {0: 7e-3},
    "TQ1_0": {52: 6e-2},
    "TQ2_0": {64: 4e-2},
}


def random_blocks(kind, *shape):
    """Return the bytes of a tensor of this shape, as [..., blocks, bytes]."""
    import gguf

    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    rng = np.random.default_rng(shape)
    blocks = rng.integers(256, size=(*shape[:-1], shape[-1] // weights, size), dtype=np.uint8)
    for at, factor in FACTORS.get(kind, {}).items():
        blocks[..., at : at + 2] = (factor * rng.uniform(0.7, 1.3, (*blocks.shape[:-1], 1))).astype("f2").view("u1")
    if kind == "IQ1_M":  # the top nibble of its factor
        blocks[..., -1] = blocks[..., -1] & 15 | 0x10
    if kind == "MXFP4":
        blocks[..., 0] = 118 + blocks[..., 0] % 4
    if kind == "NVFP4":
        blocks[..., :4] %= 24
    return blocks


def finish(writer):
    """Write out all that a `gguf.GGUFWriter` has been given, and close its file."""
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
