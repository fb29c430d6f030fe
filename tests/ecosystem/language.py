"""A tokenizer, some sentences, and tiny models on disk, for the libraries of Hugging Face."""

import random

import tokenizers
import torch
import transformers

import torchsteps as ts

SPECIAL = {"pad_token": "[PAD]", "unk_token": "[UNK]", "mask_token": "[MASK]", "eos_token": "[EOS]"}
WORDS = ["the", "a", "cat", "dog", "bird", "sees", "hears", "chases", "small", "old", "and", "sleeps"]
VOCABULARY = [*SPECIAL.values(), *WORDS]


class Learn(ts.steps.Train):
    def forward(self, module, batch):
        return module(**batch)


class Validate(ts.steps.Eval):
    forward = Learn.forward


def forward(model, batch):
    return model(**batch).loss, len(batch["input_ids"])


def sentences(n=10, seed=0):
    generator = random.Random(seed)
    return [" ".join(generator.choices(WORDS, k=generator.randint(3, 9))) for _ in range(n)]


def tokenizer():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(VOCABULARY)}, "[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **SPECIAL)


def loader(collator, n=10, seed=0, labels=False):
    """Its last batch is short."""
    rows = [dict(collator.tokenizer(text)) for text in sentences(n, seed)]
    rows = [{**row, "label": i % 2} for i, row in enumerate(rows)] if labels else rows
    return torch.utils.data.DataLoader(rows, batch_size=4, shuffle=True, collate_fn=collator)


def save_bert(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=len(VOCABULARY), max_position_embeddings=32, **sizes)
    transformers.BertForMaskedLM(config).save_pretrained(folder / "bert")
    return folder / "bert"


def save_gpt(folder):
    torch.manual_seed(0)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 32}
    config = transformers.GPT2Config(
        vocab_size=len(VOCABULARY), pad_token_id=0, bos_token_id=3, eos_token_id=3, **sizes
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder / "gpt")
    return folder / "gpt"
