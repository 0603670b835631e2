"""A real one-layer Llama whose weights make it say given tokens in order, whatever the prompt."""

import torch

from tests.support import tiny


@torch.no_grad()
def reciter(tokens, **changes):
    """Each token's embedding points at the next one's row of the head, and all others' at the first."""
    model = tiny.model("llama", num_hidden_layers=1, **changes)
    layer = model.model.layers[0]
    table = model.model.embed_tokens.weight
    head = model.lm_head.weight
    for weight in layer.self_attn.o_proj.weight, layer.mlp.down_proj.weight, table, head:
        weight.zero_()
    table[:, 0] = 1
    for step, token in enumerate(tokens):
        head[token, step] = 10
        table[token] = torch.eye(table.shape[1])[(step + 1) % len(tokens)]
    return model
