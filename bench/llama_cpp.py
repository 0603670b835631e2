"""llama.cpp's server on loopback, with the weights of a Llama model."""

from __future__ import annotations

import contextlib
import json
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

PROGRAM = shutil.which("llama-server")
SLOTS = 8
CONTEXT = 32768


def add_sizes(file: Any, config: Any) -> None:
    """Write the sizes and the RoPE base that every architecture's file states."""
    file.add_context_length(config.max_position_embeddings)
    file.add_embedding_length(config.hidden_size)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_block_count(config.num_hidden_layers)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_rope_freq_base(config.rope_parameters["rope_theta"])


def write_gguf(path: Path, model: Any, tokenizer: Any) -> None:
    """Write the model as GGUF in its own precision, with a byte-level BPE's vocabulary."""
    import gguf

    config = model.config
    file = gguf.GGUFWriter(path, "llama")
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise ValueError("only Llama models with plain RoPE are converted")
    add_sizes(file, config)
    file.add_key_length(config.head_dim)
    file.add_value_length(config.head_dim)
    file.add_rope_dimension_count(config.head_dim)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_vocab_size(config.vocab_size)

    tokens = [
        token or f"<unused{id_}>" for id_, token in enumerate(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    ]
    added = tokenizer.added_tokens_decoder
    kinds = gguf.TokenType
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(tokens)
    file.add_token_types([kinds.CONTROL if id_ in added else kinds.NORMAL for id_ in range(len(tokens))])
    file.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    file.add_bos_token_id(tokenizer.bos_token_id)
    file.add_eos_token_id(tokenizer.eos_token_id)
    file.add_add_bos_token(False)
    if tokenizer.chat_template:
        file.add_chat_template(tokenizer.chat_template)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # its RoPE pairs neighbouring channels
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        dtype = torch.float32 if weight.ndim == 1 or weight.dtype == torch.float32 else torch.float16
        file.add_tensor(names.get_name(name, [".weight"]), weight.detach().to("cpu", dtype).numpy())
    for write in file.write_header_to_file, file.write_kv_data_to_file, file.write_tensors_to_file, file.close:
        write()


def post(url: str, body: dict[str, Any]) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)


@contextlib.contextmanager
def serving(path: Path) -> Iterator[str]:
    """Yield the server's address. It reuses moved chunks, and keeps idle slots' prompts in host memory."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    flags = (
        f"--host 127.0.0.1 --port {port} --threads {torch.get_num_threads()} --ctx-size {CONTEXT} --parallel {SLOTS}"
    )
    flags += " --cache-reuse 32 --n-gpu-layers 999 --no-webui"
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([str(PROGRAM), "--model", path, *flags.split()], stdout=log, stderr=log)
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError), post(f"http://127.0.0.1:{port}/tokenize", {"content": ""}):
                    break
                time.sleep(0.1)
            else:
                log.seek(0)
                raise RuntimeError(f"llama-server did not start: {log.read()[-500:]}")
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()
            process.wait()
