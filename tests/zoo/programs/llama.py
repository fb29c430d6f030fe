"""A Llama on padded sentences of unequal lengths, with the optimizer, clipping and rates of transformers' Trainer."""

import functools

import torch
from torch import nn
from transformers import DataCollatorForLanguageModeling, LlamaConfig, LlamaForCausalLM, get_scheduler

import torchsteps as ts
from tests.zoo.program import Program
from tests.zoo.programs import sentences
from tests.zoo.programs.common import evaluate, train
from tests.zoo.programs.sentences import Learn, Validate, by_next_tokens

EPOCHS = 2


def as_one_batch(model, batches):
    """The mean loss over all the tokens of these batches, and their number."""
    outputs = [model(batch["input_ids"], batch["attention_mask"]) for batch in batches]
    logits = torch.cat([output.logits[:, :-1].flatten(0, 1) for output in outputs])
    targets = torch.cat([batch["labels"][:, 1:].flatten() for batch in batches])
    return nn.functional.cross_entropy(logits, targets), int((targets != -100).sum())


def build(accumulate):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = LlamaConfig(vocab_size=len(sentences.VOCABULARY), num_hidden_layers=1, use_cache=False, **sizes)
    model = LlamaForCausalLM(config)
    collator = DataCollatorForLanguageModeling(sentences.tokenizer(), mlm=False, pad_to_multiple_of=8)
    train_data, valid_data = sentences.loader(collator, 38), sentences.loader(collator, 9)
    groups = [
        {"params": [weight for name, weight in model.named_parameters() if "norm" not in name], "weight_decay": 0.1},
        {"params": [weight for name, weight in model.named_parameters() if "norm" in name], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.005, fused=True)
    linear = functools.partial(get_scheduler, "linear", num_warmup_steps=1)

    def train_in_windows(ranks, scheduler):
        model.train()
        batches, losses = list(ranks.share(train_data)), []
        for start in range(0, len(batches), accumulate):
            loss, tokens = as_one_batch(model, batches[start : start + accumulate])
            loss.backward()
            ranks.average(optimizer, tokens)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            losses.append((loss.item(), tokens))
        return ranks.mean(losses)

    def plain(ranks):
        updates = len(range(0, ranks.length(train_data), accumulate))
        scheduler = linear(optimizer=optimizer, num_training_steps=EPOCHS * updates)
        for _ in range(EPOCHS):
            if accumulate == 1:
                loss = train(ranks, model, train_data, optimizer, by_next_tokens, scheduler.step, clip_norm=1.0)
            else:
                loss = train_in_windows(ranks, scheduler)
            yield {"train/loss": loss, "valid/loss": evaluate(ranks, model, valid_data, by_next_tokens)}

    def pipe(iterate):
        optimize = ts.Optimize(optimizer, accumulate=accumulate, clip_norm=1.0, scheduler=linear)
        stages = {
            "train": Learn() | optimize | iterate(model, train_data),
            "valid": Validate() | iterate(model, valid_data),
        }
        return stages | ts.Epoch(EPOCHS)

    return Program(plain, pipe, lambda: {"model": model, "optimizer": optimizer}, sentences.lengths)
