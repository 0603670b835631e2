"""`kvboost-triton doctor --model`: how a model would be laid out, and what the link would allow."""

from __future__ import annotations

import argparse

from kvboost_triton import device as devices
from kvboost_triton.cli import chosen
from kvboost_triton.model import loading, planner
from kvboost_triton.options import EngineOptions

LINKS = {"PCIe 3.0 x16": 12e9, "PCIe 4.0 x16": 25e9, "PCIe 5.0 x16": 50e9}  # typical bytes a second


def run(arguments: argparse.Namespace) -> int:
    options = EngineOptions.parse(chosen(arguments, EngineOptions))
    if options.streaming_config:
        free = 1 << 62
    elif devices.has_own_memory(device := devices.resolve(options.device)):
        free = devices.free_bytes(device)
    else:
        raise ValueError("there is no card here to plan for: give its free memory, as in --vram 8GB")
    model = loading.outline(arguments.model, options)
    plan = planner.make_plan(model, options, model.dtype.itemsize, free)
    print(f"{arguments.model} in {plan.budget / 2**30:.2f} GiB")
    print(f"{plan.layers - len(plan.streamed)} of {plan.layers} layers resident (#), the others streamed (.)")
    print("".join("." if number in plan.streamed else "#" for number in range(plan.layers)), end="\n\n")
    on_host = {"streamed layers, on the host": plan.bytes_per_pass, "embedding, on the host": plan.table_bytes}
    for name, size in {**plan.parts, "in all, on the device": plan.device_bytes, **on_host}.items():
        note = f"  ({plan.pages * options.block_size} tokens)" if name == "KV pool" else ""
        print(f"  {name:<30}{size / 2**30:7.2f} GiB{note}")
    if plan.streamed:
        print(f"\nEach step moves {plan.bytes_per_pass / 1e9:.2f} GB, so the link allows one request at most:")
        for link, rate in LINKS.items():
            print(f"  {link} (about {rate / 1e9:.0f} GB/s)  {rate / plan.bytes_per_pass:7.2f} tokens/s")
    return 0
