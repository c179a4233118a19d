"""A chat model with random weights and chats for it, where nothing can be downloaded."""

import json
import random
from pathlib import Path
from typing import Any

from generated import write_tokenizer

# The tokenizer's words are w0, w1 and so on, and w1 is its end token. TRL needs `generation`.
TEMPLATE = (
    "{% for turn in messages %}{% if turn.role == 'user' %}w2 {{ turn.content }} {% else %}"
    "w3 {% generation %}{{ turn.content }} w1 {% endgeneration %}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}w3 {% endif %}"
)
FIRST_PLAIN_WORD = 20
LONGEST_TURN = 500


def write_model(folder: Path, sizes: dict[str, Any]) -> Path:
    from transformers import LlamaConfig, LlamaForCausalLM

    write_tokenizer(folder, sizes["vocab_size"], TEMPLATE)
    configuration = LlamaConfig(**sizes, tie_word_embeddings=True, eos_token_id=1)
    LlamaForCausalLM(configuration).save_pretrained(folder)
    return folder


def write_chats(file: Path, count: int, vocabulary: int) -> Path:
    """Questions have 27 tokens at the median and answers 55, with a long tail."""
    draws = random.Random(0)

    def turn(role: str, log_length: float) -> dict[str, str]:
        length = min(LONGEST_TURN, 1 + int(draws.lognormvariate(log_length, 0.8)))
        words = [f"w{draws.randrange(FIRST_PLAIN_WORD, vocabulary)}" for _ in range(length)]
        return {"role": role, "content": " ".join(words)}

    with file.open("w") as opened:
        for _ in range(count):
            print(json.dumps({"messages": [turn("user", 3.3), turn("assistant", 4)]}), file=opened)
    return file
