"""The options of predict.py that reach a task in its `Request`. Imports no torch."""

from argparse import ArgumentParser, Namespace
from typing import Any

from utils.errors import UsageError


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--top_k", type=positive, default=5, help="labels an image, in .jsonl")
    parser.add_argument("--length", type=positive, default=200, help="tokens to write at most")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest")
    parser.add_argument("--chat", action="store_true", help="answer each input as a user's turn")


def read_options(arguments: Namespace) -> dict[str, Any]:
    if not 0 <= arguments.temperature < float("inf"):
        raise UsageError("--temperature must be a number from 0 up.")
    return {name: getattr(arguments, name) for name in ("top_k", "length", "temperature", "chat")}
