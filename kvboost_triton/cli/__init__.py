"""The `kvboost-triton` command."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import importlib.metadata
import logging
import os
import signal
import sys
import threading
from collections.abc import Sequence
from typing import Any

from kvboost_triton import __version__
from kvboost_triton.cli.scenarios import SCENARIOS
from kvboost_triton.option_parsers import parse_size
from kvboost_triton.options import EngineOptions, RequestOptions, SpeculativeConfig, StreamingConfig

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ALIASES = {"--context-length": ["--max-model-len"]}
_VRAM = "the device memory to fit in, such as 8GB (default: what is free)"


def version(package: str) -> str:
    if package == "kvboost-triton":
        return __version__
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _value(text: str) -> Any:
    """A number where the text is one. The options' own checks do the rest."""
    for kind in int, float:
        try:
            return kind(text)
        except ValueError:
            continue
    return text


def _budget(text: str) -> StreamingConfig:
    try:
        return StreamingConfig(parse_size("it", text, least=1))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _add_flags(parser: argparse.ArgumentParser, title: str, options: type[EngineOptions | RequestOptions]) -> None:
    group = parser.add_argument_group(title)
    for option in dataclasses.fields(options):
        if meaning := option.metadata["help"]:
            flag = "--" + option.name.replace("_", "-")
            kind = str(option.type)
            if option.default not in (None, ()):
                meaning += f" (default: {option.default})"
            if kind == "bool":
                group.add_argument(flag, action=argparse.BooleanOptionalAction, help=meaning)
            elif kind.startswith("tuple"):
                group.add_argument(flag, action="append", metavar="TEXT", help=meaning)
            else:
                flags = [flag, *_ALIASES.get(flag, ())]
                group.add_argument(*flags, type=str if kind.startswith("str") else _value, metavar="X", help=meaning)


def chosen(arguments: argparse.Namespace, options: type[EngineOptions | RequestOptions]) -> dict[str, Any]:
    """The options of one kind that the command line sets, checked."""
    given = {option.name: getattr(arguments, option.name, None) for option in dataclasses.fields(options)}
    parsed = options.parse(given)
    if isinstance(parsed, EngineOptions):
        given["chat_template"] = parsed.chat_template  # its file may be a pipe, which can be read only once
    return {name: value for name, value in given.items() if value is not None}


def _given(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


def engine_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """All that the command line gives `from_pretrained`."""
    arguments.remote_cache_url = arguments.remote_cache_url or os.environ.get("KVBOOST_REMOTE_CACHE_URL") or None
    options = chosen(arguments, EngineOptions)
    if (draft := _given(arguments, "draft_model_id", "draft_k")) or arguments.speculate:
        options["speculative_config"] = SpeculativeConfig(**draft)
    if kept := _given(arguments, "keep_first_k", "keep_last_k"):
        options["streaming_config"] = dataclasses.replace(options.get("streaming_config", StreamingConfig()), **kept)
    return options | _given(arguments, "revision", "cache_dir", "trust_remote_code", "gguf_file", "tokenizer")


def _add_engine(command: argparse.ArgumentParser) -> None:
    command.add_argument("--model", default=DEFAULT_MODEL, help="a name on the Hub, or a folder (%(default)s)")
    _add_flags(command, "engine", EngineOptions)
    group = command.add_argument_group("speculative decoding")
    group.add_argument("--speculate", action="store_true", help="draft tokens by looking them up in the text")
    group.add_argument("--draft-model", dest="draft_model_id", metavar="NAME", help="draft with this model instead")
    group.add_argument("--draft-k", type=_value, metavar="X", help="the most tokens in a draft (default: 5)")


def _add_loading(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("loading")
    group.add_argument("--revision", help="a branch, tag or commit on the Hub")
    group.add_argument("--gguf-file", metavar="FILE", help="a GGUF file in the model's folder or repository")
    group.add_argument("--tokenizer", metavar="NAME", help="a name on the Hub, or a folder (default: the model's own)")
    group.add_argument("--cache-dir", metavar="FOLDER", help="where downloads are kept")
    group.add_argument("--trust-remote-code", action="store_true", default=None, help="run the checkpoint's own code")
    group.add_argument("--vram", dest="streaming_config", type=_budget, metavar="SIZE", help=_VRAM)
    for end in "first", "last":
        group.add_argument(f"--keep-{end}-k", type=_value, metavar="X", help=f"stream all but the {end} so many layers")


def _add_server(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (%(default)s)")
    add("--port", type=int, default=8000, help="0 for any that is free (%(default)s)")
    add("--model-name", metavar="NAME", help="what clients call the model (default: --model)")
    add("--api-key", action="append", metavar="KEY", help="may be repeated; KVBOOST_API_KEYS holds a list of more")
    add("--admin-key", metavar="KEY", help="reads /metrics and /v1/stats for all API keys; or set KVBOOST_ADMIN_KEY")
    add(
        "--allowed-hosts",
        action="append",
        metavar="NAME",
        help="a name that clients reach a server with no key by, such as a proxy's; may be repeated; * for any",
    )
    add(
        "--adapter",
        action="append",
        dest="adapters",
        metavar="NAME=PATH",
        help="a LoRA adapter, served as the model NAME",
    )
    add("--warm", action="append", metavar="FILE|TEXT", help="cache this at the start, also as a system message")
    add("--reasoning-parser", nargs="?", const="auto", metavar="NAME", help="always give thinking as reasoning_content")
    add("--no-literal-messages", action="store_true", help="read special tokens in messages and tools as such")
    add("--allowed-origins", action="append", metavar="ORIGIN", help="let browsers call from it; may be repeated")
    add("--max-queue-size", type=int, default=256, metavar="X", help="the most choices that wait (%(default)s)")
    add("--request-timeout", type=float, default=600, metavar="SECONDS", help="for one request (%(default)s)")
    add("--max-body-bytes", default=8 << 20, metavar="SIZE", help="in one request (8MB)")
    add("--log-level", default="info", choices=["debug", "info", "warning", "error"])
    for name in "--batch-window-ms", "--workers":
        add(name, type=float, metavar="X", help="has no effect")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kvboost-triton", description="KV cache reuse for Hugging Face models.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('kvboost-triton')}")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="run a scenario beside plain transformers")
    demo.add_argument("name", nargs="?", choices=SCENARIOS, help="default: chat, rag and agent")
    generate = commands.add_parser("generate", help="answer one prompt")
    generate.add_argument("prompt", help="the prompt, or - to read it from standard input")
    generate.add_argument("--raw", action="store_true", help="continue the text, without the model's chat template")
    _add_flags(generate, "generation", RequestOptions)
    serve = commands.add_parser("serve", help="serve OpenAI's and Anthropic's APIs")
    serve.add_argument("named_model", nargs="?", metavar="MODEL", help="the same as --model")
    _add_server(serve)
    for command in demo, generate, serve:
        _add_engine(command)
    for command in generate, serve:
        _add_loading(command)
    doctor = commands.add_parser("doctor", help="show the card and versions, and check each kernel")
    doctor.add_argument("--device", help="the device to check (default: the best one present)")
    doctor.add_argument("--model", help="instead, show how this model would run and be laid out, from its config alone")
    doctor.add_argument("--vram", dest="streaming_config", type=_budget, metavar="SIZE", help=_VRAM)
    doctor.add_argument("--num-blocks", type=int, metavar="X", help="pages of 16 tokens in the plan's pool")

    tune = commands.add_parser("tune", help="time the kernels' tiles on this card, and store the fastest")
    tune.add_argument("model", nargs="?", metavar="MODEL", help="tune for its shapes (default: the usual ones)")
    tune.add_argument("--device", help="the card to tune (default: the first)")
    tune.add_argument("--minutes", type=float, default=4.5, metavar="X", help="to take in all (%(default)s)")
    return parser


def _interrupt(*_: object) -> None:
    """Begin an orderly exit, and leave the next Ctrl-C to end the process at once."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    raise KeyboardInterrupt


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if named := getattr(arguments, "named_model", None):
        if arguments.model not in (DEFAULT_MODEL, named):
            parser.error(f"two models are named: {named} and {arguments.model}")
        arguments.model = named
    logging.basicConfig(format="%(message)s")
    logging.getLogger("kvboost_triton").setLevel(getattr(arguments, "log_level", "info").upper())
    usual = signal.default_int_handler
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGINT) is usual:
        signal.signal(signal.SIGINT, _interrupt)
    try:
        return importlib.import_module(f"{__name__}.{arguments.command}").run(arguments)
    except (ValueError, OSError, RuntimeError, FloatingPointError) as error:
        print(f"kvboost-triton: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        if signal.getsignal(signal.SIGINT) is _interrupt:
            signal.signal(signal.SIGINT, usual)
