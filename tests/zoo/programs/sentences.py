"""A tokenizer, some sentences, and tiny models on disk, for the libraries of Hugging Face."""

import random

import tokenizers
import torch
from transformers import BertConfig, BertForMaskedLM, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast, logging

import torchsteps as ts

SPECIAL = {"pad_token": "[PAD]", "unk_token": "[UNK]", "mask_token": "[MASK]", "eos_token": "[EOS]"}
WORDS = ["the", "a", "cat", "dog", "bird", "sees", "hears", "chases", "small", "old", "and", "sleeps"]
VOCABULARY = [*SPECIAL.values(), *WORDS]

logging.disable_progress_bar()


class Learn(ts.steps.Train):
    def forward(self, module, batch):
        return module(**batch)


class Validate(ts.steps.Eval):
    forward = Learn.forward


def by_labels(model, batch):
    """The loss of a classifier or of a masked model, which is the mean over the labels that are not padding."""
    return model(**batch).loss, int((batch["labels"] != -100).sum())


def by_next_tokens(model, batch):
    """The loss of a causal model, which does not predict the first token."""
    return model(**batch).loss, int((batch["labels"][:, 1:] != -100).sum())


def lengths(batch):
    return batch["attention_mask"].sum(dim=1).tolist()


def tokenizer():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(VOCABULARY)}, "[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, **SPECIAL)


def loader(collator, n=14, labels=False):
    """Its last batch is short."""
    generator = random.Random(n)
    texts = [" ".join(generator.choices(WORDS, k=generator.randint(3, 9))) for _ in range(n)]
    rows = [dict(collator.tokenizer(text)) for text in texts]
    rows = [{**row, "label": i % 2} for i, row in enumerate(rows)] if labels else rows
    return torch.utils.data.DataLoader(rows, batch_size=4, shuffle=True, collate_fn=collator)


def saved_bert():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    BertForMaskedLM(BertConfig(vocab_size=len(VOCABULARY), max_position_embeddings=32, **sizes)).save_pretrained("bert")
    return "bert"


def saved_gpt():
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 32}
    config = GPT2Config(vocab_size=len(VOCABULARY), pad_token_id=0, bos_token_id=3, eos_token_id=3, **sizes)
    GPT2LMHeadModel(config).save_pretrained("gpt")
    return "gpt"
