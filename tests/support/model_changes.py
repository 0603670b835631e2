"""What programs do to a model that an engine has been made from. Each change alters the model's answers."""

import torch
from torch import nn

from tests.support import tiny


def fused_optimiser(model):
    ids = torch.tensor([tiny.tokens(20, 5)], device=model.device)
    with torch.enable_grad():
        model.requires_grad_()(ids, labels=ids).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=3e-2, fused=not tiny.SIMULATED).step()
    model.zero_grad()


def write_through_data(model):
    model.model.layers[0].post_attention_layernorm.weight.data.mul_(1.5)


def rows_swapped(model):
    weight = model.model.embed_tokens.weight.data
    weight.copy_(weight.flip(0))


def new_data(model):
    weight = model.model.layers[0].input_layernorm.weight
    weight.data = weight.data * 1.5


def assigned_state(model):
    model.load_state_dict({name: value * 1.1 for name, value in model.state_dict().items()}, assign=True)


def new_head(model):
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().roll(1, 0))


def layers_swapped(model):
    layers = model.model.layers
    layers[0].mlp, layers[1].mlp = layers[1].mlp, layers[0].mlp


def new_activation(model):
    mlp = model.model.layers[0].mlp
    mlp.act_fn = nn.Tanh() if isinstance(mlp.act_fn, nn.ReLU) else nn.ReLU()


def new_epsilon(model):
    model.model.layers[0].input_layernorm.variance_epsilon += 0.1


def new_frequencies(model):
    model.model.rotary_emb.inv_freq.mul_(0.5)
    model.model.rotary_emb.original_inv_freq = model.model.rotary_emb.inv_freq.clone()


def cast_and_back(model):
    for weight in model.parameters():
        weight.data = (1.01 * weight.data).bfloat16().float()


def steering_hook(model):
    return model.model.layers[0].register_forward_hook(lambda module, inputs, output: output.roll(1, -1))


OF_VALUES = fused_optimiser, write_through_data, rows_swapped
OF_MODULES = new_data, assigned_state, new_head, layers_swapped, new_activation, new_epsilon, new_frequencies
ALL = *OF_VALUES, *OF_MODULES, cast_and_back
