"""Fine-tuning models that ``from_pretrained`` has left in eval mode, whole or through peft's adapters."""

import functools

import peft
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    DataCollatorForLanguageModeling,
    DataCollatorWithPadding,
    get_scheduler,
)
from transformers.optimization import Adafactor, AdafactorSchedule

import torchsteps as ts
from tests.zoo.program import Program
from tests.zoo.programs import sentences
from tests.zoo.programs.common import evaluate, train
from tests.zoo.programs.sentences import Learn, Validate, by_labels, by_next_tokens

EPOCHS = 3


def classifier(is_partial):
    model = AutoModelForSequenceClassification.from_pretrained(sentences.saved_bert(), num_labels=2)
    assert not model.training
    collator = DataCollatorWithPadding(sentences.tokenizer(), pad_to_multiple_of=16)
    data, held_out = sentences.loader(collator, labels=True), sentences.loader(collator, 5, labels=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)
    linear = functools.partial(get_scheduler, "linear", num_warmup_steps=2)

    def plain(ranks):
        scheduler = linear(optimizer=optimizer, num_training_steps=EPOCHS * ranks.length(data) if is_partial else 12)
        for _ in range(EPOCHS):
            yield {"train/loss": train(ranks, model, data, optimizer, by_labels, scheduler.step)}
            yield {"valid/loss": evaluate(ranks, model, held_out, by_labels)}

    def pipe(iterate):
        scheduler = linear if is_partial else linear(optimizer=optimizer, num_training_steps=12)
        stages = {
            "train": Learn() | ts.Optimize(optimizer, scheduler=scheduler) | iterate(model, data),
            "valid": Validate() | iterate(model, held_out),
        }
        return stages | ts.Epoch(EPOCHS)

    return Program(plain, pipe, lambda: {"model": model, "optimizer": optimizer}, sentences.lengths)


def masked(has_weight=False, seed=None):
    """With a seed, the collator draws the masks from a generator of its own."""
    model = AutoModelForMaskedLM.from_pretrained(sentences.saved_bert())
    data = sentences.loader(DataCollatorForLanguageModeling(sentences.tokenizer(), mlm_probability=0.5, seed=seed))
    options = {"weight": lambda batch: int((batch["labels"] != -100).sum())} if has_weight else {}
    return fine_tune(model, data, torch.optim.AdamW(model.parameters(), lr=0.005), by_labels, **options)


def causal_data():
    return sentences.loader(DataCollatorForLanguageModeling(sentences.tokenizer(), mlm=False))


def recomputing():
    model = AutoModelForCausalLM.from_pretrained(sentences.saved_gpt())
    model.activation_checkpointing_enable()
    return fine_tune(model, causal_data(), torch.optim.AdamW(model.parameters(), lr=0.005), by_next_tokens)


def adafactor(has_schedule):
    model = AutoModelForCausalLM.from_pretrained(sentences.saved_gpt())
    optimizer = Adafactor(model.parameters(), scale_parameter=True, relative_step=True, warmup_init=True, lr=None)
    scheduler = AdafactorSchedule(optimizer) if has_schedule else None
    return fine_tune(model, causal_data(), optimizer, by_next_tokens, scheduler)


def lora(recomputes):
    base = AutoModelForCausalLM.from_pretrained(sentences.saved_gpt())
    if recomputes:
        base.activation_checkpointing_enable()
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=4, lora_dropout=0.1, fan_in_fan_out=True)
    return adapt(base, config, by_next_tokens)


def prompt_tuning():
    """The prompt comes first, so the first token of the text is predicted too."""
    base = AutoModelForCausalLM.from_pretrained(sentences.saved_gpt())
    return adapt(base, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), by_labels)


def adapt(base, config, forward):
    model = peft.get_peft_model(base, config)
    assert {module.training for module in model.modules()} == {False, True}  # The base's dropout is off.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)
    return fine_tune(model, causal_data(), optimizer, forward, get_scheduler("linear", optimizer, 0, 12))


def fine_tune(model, data, optimizer, forward, scheduler=None, **options):
    def plain(ranks):
        for _ in range(EPOCHS):
            yield {"train/loss": train(ranks, model, data, optimizer, forward, scheduler and scheduler.step)}
            yield {"valid/loss": evaluate(ranks, model, data, forward)}

    def pipe(iterate):
        stages = {
            "train": Learn() | ts.Optimize(optimizer, scheduler=scheduler) | iterate(model, data, **options),
            "valid": Validate() | iterate(model, data, **options),
        }
        return stages | ts.Epoch(EPOCHS)

    return Program(plain, pipe, lambda: {"model": model, "optimizer": optimizer}, sentences.lengths)
