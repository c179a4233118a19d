"""Corpora and a tiny Hugging Face model, made on the spot."""

import itertools
import json
import random
import re

WORDS = re.split(" ", "the a one cat dog bird sees hears likes and but today . , naïve 鳥 \n")
TINY_GPT = [
    *("--task.model_args", "{layers: 2, width: 16, heads: 2}", "--task.context_length", 16),
    *("--batch_size", 12, "--micro_batch_size", 4, "--task.sample_length", 5),
    *("--task.max_val_tokens", 200, "--num_threads", 1, "--device", "cpu"),
    *("--steps", 20, "--log_every", 3, "--eval_every", 10),
]
TINY_HF = TINY_GPT[2:]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}<turn>{{ turn.role }}\n{{ turn.content }}<done>\n"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def prose(words, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def write_lines(path, records):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))
    return path


def unequal_pairs(count):
    """Most completions have a letter or none; a few fill the context."""
    generator = random.Random(0)
    lengths = generator.choices([0, 1, 1, 1, 12], k=count)
    return [
        {
            "prompt": "q" * generator.randrange(4),
            "completion": "".join(generator.sample("abcdefghijklm", n)),
        }
        for n in lengths
    ]


def chat(*contents):
    """The user and the assistant take turns."""
    turns = zip(itertools.cycle(["user", "assistant"]), contents)
    return [{"role": role, "content": content} for role, content in turns]


def unequal_chats(count):
    generator = random.Random(0)

    def words():
        return " ".join(generator.choices(WORDS[:9], k=generator.choice([1, 1, 2, 6])))

    turns = generator.choices([2, 2, 4], k=count)
    return [{"messages": chat(*(words() for _ in range(n)))} for n in turns]


def make_text_task(cache, data, **settings):
    from tasks.language_model.settings import Settings
    from tasks.language_model.task import LanguageModel

    # Most tests repeat one record.
    settings = {"context_length": 8, "data_dir": str(cache), "overlap": "keep", **settings}
    return LanguageModel(Settings(data=data and str(data), **settings))


def tokens(task, split="train"):
    return task.splits[split].corpus.tokens[:].tolist()


def label_by_hand(tokenizer, messages):
    """A chat's ids and labels under CHAT_TEMPLATE, by none of the project's code."""
    ids, labels = [tokenizer.bos_token_id], [-100]
    for turn in messages:
        parts = [f"<turn>{turn['role']}\n", f"{turn['content']}<done>", "\n"]
        for part, counts in zip(parts, [False, turn["role"] == "assistant", False], strict=True):
            own = tokenizer.encode(part, add_special_tokens=False)
            ids, labels = ids + own, labels + (own if counts else [-100] * len(own))
    return ids, labels


def write_hf_model(folder, chat_template=None):
    """A Llama with tied embeddings, 16-bit weights, and a BPE tokenizer that adds a first token."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=290, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet
    )
    inner.train_from_iterator([prose(2000)], trainer)
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")
    if chat_template:
        tokenizer.add_tokens(["<turn>", "<done>"], special_tokens=True)
        tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    configuration = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=128 if chat_template else 32,
        attention_dropout=0.1,
        initializer_range=0.3,
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=1,
    )
    LlamaForCausalLM(configuration).bfloat16().save_pretrained(folder)
    return folder
