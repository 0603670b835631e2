"""Random LoRA adapters, written by peft."""

import copy

import pytest
import torch


def adapt(model, folder, seed=1, **settings):
    """Saves a random adapter, and returns the model with it merged in."""
    peft = pytest.importorskip("peft")
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False, **settings})
    adapted = peft.get_peft_model(copy.deepcopy(model), config)
    adapted.save_pretrained(folder)
    return adapted.merge_and_unload().eval()
