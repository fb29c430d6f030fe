import peft
import pytest
import torch
import transformers

import torchsteps as ts
from tests.ecosystem import language
from tests.ecosystem.harness import check, evaluate, train
from tests.ecosystem.language import Learn, Validate, forward


def lora():
    return peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=4, lora_dropout=0.1, fan_in_fan_out=True)


def prompt_tuning():
    return peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)


@pytest.mark.parametrize(("config", "recomputes"), [(lora, False), (lora, True), (prompt_tuning, False)])
def test_an_adapter_trains_as_after_model_train(tmp_path, config, recomputes):
    saved = language.save_gpt(tmp_path)

    def script():
        base = transformers.AutoModelForCausalLM.from_pretrained(saved)
        if recomputes:
            base.activation_checkpointing_enable()
        model = peft.get_peft_model(base, config())
        assert {module.training for module in model.modules()} == {False, True}  # The base's dropout is off.
        collator = transformers.DataCollatorForLanguageModeling(language.tokenizer(), mlm=False)
        data, held_out = language.loader(collator), language.loader(collator, 5, 1)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, 2 * len(data))

        def plain():
            for _ in range(2):
                loss = train(model, data, optimizer, forward, scheduler.step)
                yield {"train/loss": loss, "valid/loss": evaluate(model, held_out, forward)}

        stages = {
            "train": Learn() | ts.Optimize(optimizer, scheduler=scheduler) | ts.Iteration(model, data),
            "valid": Validate() | ts.Iteration(model, held_out),
        }
        return stages | ts.Epoch(2), model, plain

    check(script, tmp_path)
