import functools
import json

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSequenceClassification
from transformers.optimization import Adafactor, AdafactorSchedule

import torchsteps as ts
from tests.ecosystem import language
from tests.ecosystem.harness import check, evaluate, train
from tests.ecosystem.language import Learn, Validate, forward


@pytest.mark.parametrize("given_as", ["instance", "partial"])
def test_fine_tuning_a_classifier_with_get_scheduler(tmp_path, given_as):
    saved = language.save_bert(tmp_path)
    linear = functools.partial(transformers.get_scheduler, "linear", num_warmup_steps=2)

    def script():
        model = AutoModelForSequenceClassification.from_pretrained(saved, num_labels=2)
        assert not model.training
        collator = transformers.DataCollatorWithPadding(language.tokenizer())
        data, held_out = language.loader(collator, labels=True), language.loader(collator, 5, 1, labels=True)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        built = linear(optimizer=optimizer, num_training_steps=6) if given_as == "instance" else None

        def plain():
            scheduler = built or linear(optimizer=optimizer, num_training_steps=2 * len(data))
            for _ in range(2):
                loss = train(model, data, optimizer, forward, scheduler.step)
                yield {"train/loss": loss, "valid/loss": evaluate(model, held_out, forward)}

        stages = {
            "train": Learn() | ts.Optimize(optimizer, scheduler=built or linear) | ts.Iteration(model, data),
            "valid": Validate() | ts.Iteration(model, held_out),
        }
        return stages | ts.Epoch(2), model, plain

    check(script, tmp_path)


def test_random_masks_with_a_weight_by_tokens(tmp_path):
    saved = language.save_bert(tmp_path)

    def targets(batch):
        return int((batch["labels"] != -100).sum())

    def script():
        model = AutoModelForMaskedLM.from_pretrained(saved)
        collator = transformers.DataCollatorForLanguageModeling(language.tokenizer(), mlm_probability=0.5, seed=1)
        data, optimizer = language.loader(collator), torch.optim.AdamW(model.parameters(), lr=0.05)

        def plain():
            for _ in range(2):
                yield {
                    "loss": train(model, data, optimizer, lambda model, batch: (model(**batch).loss, targets(batch)))
                }

        return Learn() | ts.Optimize(optimizer) | ts.Iteration(model, data, weight=targets) | ts.Epoch(2), model, plain

    check(script, tmp_path)


def causal(saved):
    collator = transformers.DataCollatorForLanguageModeling(language.tokenizer(), mlm=False)
    return AutoModelForCausalLM.from_pretrained(saved), language.loader(collator)


def test_gradient_checkpointing(tmp_path):
    saved = language.save_gpt(tmp_path)

    def script():
        model, data = causal(saved)
        model.activation_checkpointing_enable()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)

        def plain():
            for _ in range(2):
                yield {"loss": train(model, data, optimizer, forward)}

        return Learn() | ts.Optimize(optimizer) | ts.Iteration(model, data) | ts.Epoch(2), model, plain

    check(script, tmp_path)

    # It changes no number, so see that each of the six batches goes through a block twice.
    run, model, _ = script()
    calls = []
    model.transformer.h[0].ln_1.register_forward_pre_hook(lambda *_: calls.append(None))
    run.run(verbose=False)
    assert len(calls) == 12


@pytest.mark.parametrize("has_schedule", [False, True])
def test_adafactor_with_no_rate(tmp_path, has_schedule):
    saved = language.save_gpt(tmp_path)

    def script():
        model, data = causal(saved)
        optimizer = Adafactor(model.parameters(), scale_parameter=True, relative_step=True, warmup_init=True, lr=None)
        scheduler = AdafactorSchedule(optimizer) if has_schedule else None

        def plain():
            for _ in range(2):
                yield {"loss": train(model, data, optimizer, forward, scheduler.step if scheduler else lambda: None)}

        optimize = ts.Optimize(optimizer, scheduler=scheduler)
        return Learn() | optimize | ts.Iteration(model, data) | ts.Epoch(2), model, plain

    check(script, tmp_path)


def test_generated_text_reaches_a_writer(tmp_path):
    saved, tokenizer = language.save_gpt(tmp_path), language.tokenizer()
    prompts, expected, logs = tokenizer(["the cat", "a dog"], return_tensors="pt"), [], []

    def generate(model, batch):
        return tokenizer.batch_decode(model.generate(**batch, do_sample=True, max_new_tokens=4))

    class Generate(ts.steps.Eval):
        def forward(self, module, batch):
            return generate(module, batch)

    def script():
        model, data = causal(saved)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        logs.append(tmp_path / ("whole.jsonl" if len(logs) < 2 else "resumed.jsonl"))

        def plain():
            for _ in range(2):
                yield {"train/loss": train(model, data, optimizer, forward)}
                expected.append("\n".join(generate(model.eval(), prompts)))

        stages = {
            "train": Learn() | ts.Optimize(optimizer) | ts.Iteration(model, data),
            "samples": Generate() | ts.Iteration(model, [prompts]) | {"text": ts.Collect()},
        }
        return stages | ts.Epoch(2) | ts.writers.JSONL(logs[-1]), model, plain

    check(script, tmp_path)
    assert expected[0] != expected[1]
    for log in {*logs}:
        assert [json.loads(line)["samples/text"] for line in log.read_text().splitlines()] == expected
