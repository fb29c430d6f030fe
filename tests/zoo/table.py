"""The table: programs by promises. Each cell that a row does not name holds. docs/works-with.md is made from this."""

from tests.zoo.row import DoesNotApply, Fault, Row


def each(argument, *values):
    return {f"{argument}-{value}": {argument: value} for value in values}


# A resume that is not exact ends with other weights and other losses.
ENDS_ELSEWHERE = "The (state|report) differs"
BEFORE_NORMS = r"(unit0|2\.0)\.conv\.bias$"
OF_KEYS = r"key\.bias$"  # Softmax takes it out again.

VISION = [
    Row("classification.build", "torchvision: EfficientNet, augmentation in workers, parameter groups, warm-up"),
    Row(
        "detection.build",
        "torchvision: Faster R-CNN with mAP, and images with no object",
        replays=False,
    ),
    Row(
        "with_timm.recipe",
        "timm: `create_model`, `create_loader`, `create_optimizer_v2`, clipping, `ModelEmaV3`",
    ),
    Row(
        "with_timm.an_optimizer",
        "timm: AdamP, Adan, Kron, Lamb, Lion, Lookahead, MADGRAD, Muon, RMSpropTF",
        each("name", "adamp", "adan", "kron", "lamb", "lion", "lookahead_adam", "madgrad", "muon", "rmsproptf"),
    ),
    Row(
        "with_timm.scheduler_by_epochs",
        "timm: the cosine and step schedulers, by epochs",
        {
            "cosine": {"sched": "cosine", "warmup_epochs": 2},
            "step": {"sched": "step", "decay_epochs": 2, "noise": 0.25},
        },
    ),
    Row("with_timm.scheduler_by_updates", "timm: the cosine scheduler, by updates", each("is_partial", False, True)),
    # Most of these stops come while it is counting bad epochs.
    Row("with_timm.plateau", "timm: the plateau scheduler", stops=(5, 10, 15, 20, 25, 30, 35)),
    Row(
        "segmentation.build",
        "MONAI: a 3D U-Net on random crops, with workers",
        each("workers", 2),
        replays=False,
        noise=BEFORE_NORMS,
    ),
    Row(
        "segmentation.build",
        "MONAI: the same with no workers",
        each("workers", 0),
        replays=False,
        noise=BEFORE_NORMS,
    ),
    Row(
        "segmentation.build",
        "MONAI: `RandSpatialCropd` with no workers",
        {"spatial": {"workers": 0, "balanced": False}},
        replays=False,
        noise=BEFORE_NORMS,
    ),
    Row("dino.build", "DINO: a momentum teacher, several crops, scheduled weight decay", replays=False),
    Row("byol.build", "BYOL: a momentum target with a schedule of its own"),
    Row("moco.build", "MoCo: a queue of keys in plain attributes", replays=False),
    Row("swa.build", "stochastic weight averaging with `torch.optim.swa_utils`", stops=(2, 5, 15, 22)),
]

GENERATIVE = [
    Row("ddpm.build", "diffusers: a DDPM with `UNet2DModel`, `get_scheduler`, clipping, `EMAModel`"),
    Row(
        "dcgan.build",
        "DCGAN with `backward()` calls in the step, with `Optimize` or with bare optimizers",
        each("steps_by_hand", False, True),
        replays=False,
    ),
    Row("lazy_gan.build", "a GAN with lazy R1 and path length penalties, and an averaged generator", replays=False),
    # At 2, the pools are not yet full.
    Row("cyclegan.build", "CycleGAN with image pools", stops=(2, 7, 17), replays=False),
]

LANGUAGE = [
    Row("llama.build", "transformers: a Llama with padded labels, parameter groups, clipping", each("accumulate", 1)),
    Row(
        "llama.build",
        "transformers: the same with accumulation, against one large batch",
        each("accumulate", 3),
        rounds=True,
    ),
    Row(
        "with_transformers.classifier",
        "transformers: a classifier from `from_pretrained`, with `get_scheduler`",
        each("is_partial", False, True),
    ),
    Row(
        "with_transformers.masked",
        "transformers: BERT with random masks",
        each("has_weight", False, True),
        noise=OF_KEYS,
    ),
    Row(
        "with_transformers.masked",
        "transformers: the same with a `seed` for the collator",
        each("seed", 1),
        noise=OF_KEYS,
    ),
    Row("with_transformers.recomputing", "transformers: GPT-2 with gradient checkpointing", replays=False),
    Row(
        "with_transformers.adafactor",
        "transformers: `Adafactor` with no rate",
        each("has_schedule", False, True),
        replays=False,
    ),
    Row(
        "with_transformers.lora",
        "peft: LoRA, with and without gradient checkpointing",
        each("recomputes", False, True),
        replays=False,
    ),
    Row("with_transformers.prompt_tuning", "peft: prompt tuning", replays=False),
    Row(
        "lstm.build",
        "an LSTM language model that carries its state from batch to batch",
        cells={"two_ranks": DoesNotApply("Each batch continues the one before, so the script must split its text.")},
        stops=(3, 8, 10, 18, 23),  # 8 and 18 are in validation.
        replays=False,
    ),
]

DATA = [
    Row("with_torchdata.stateful", "torchdata: `StatefulDataLoader` with augmentation", each("workers", 0)),
    Row(
        "with_torchdata.stateful",
        "torchdata: the same with workers",
        each("workers", 2),
    ),
    Row(
        "with_torchdata.of_nodes",
        "torchdata: a `Loader` of `nodes`",
    ),
    Row(
        "with_datasets.build",
        "datasets: `with_format`, a random `with_transform`, a shuffled stream",
        each("kind", "with_format", "with_transform", "stream"),
        replays=False,
    ),
    Row(
        "with_tensordict.as_batches",
        "tensordict: `TensorDictModule`, with batches from a loader, `ts.Batches`, `split` or a generator",
        each("source", "DataLoader", "Batches", "split", "generator"),
        replays=False,
    ),
    Row(
        "with_tensordict.as_samples",
        "tensordict: a `TensorDict` as a sample",
        each("is_listed", False, True),
        replays=False,
    ),
    Row("with_tensordict.as_outputs", "tensordict: a `TensorDict` as an output, and in `Collect`", replays=False),
    Row("with_tensordict.of_a_tensorclass", "tensordict: a tensorclass as a batch", replays=False),
    Row(
        "graphs.whole_graphs",
        "torch_geometric: graph classification, with its `DataLoader` and `DynamicBatchSampler`",
        {"": {}, "dynamic": {"most_nodes": 20}, "num_steps": {"most_nodes": 20, "num_steps": 3}},
        replays=False,
    ),
    Row(
        "graphs.nodes",
        "torch_geometric: node classification on one whole graph",
        cells={"two_ranks": DoesNotApply("One whole graph is one batch, which two ranks cannot share.")},
        replays=False,
    ),
]

OTHERS = [
    Row("reinforce.build", "gymnasium: REINFORCE, with wrappers that normalize and count", replays=False),
    # 5 is before the first update.
    Row("dqn.build", "gymnasium: DQN with a replay buffer and a target network", stops=(5, 26, 64), replays=False),
    Row(
        "ppo.build",
        "gymnasium: PPO on a vector of environments",
        stops=(1, 4, 8, 20),  # 1 is between a rollout and its first update.
    ),
    Row(
        "dp_sgd.build",
        "Opacus: `make_private` with Poisson sampling",
        replays=False,
    ),
    Row(
        "dp_sgd.build",
        "Opacus: empty batches, and the privacy budget in the history",
        {"empty": {"batch_size": 2, "reports_budget": True}},
        cells={
            "two_ranks": Fault(
                "On several ranks Opacus leaves out empty batches, and then waits for a rank that has run out. That "
                "raises an error.",
                "has no batch in this turn",
            )
        },
        replays=False,
    ),
    Row(
        "dp_sgd.build",
        "Opacus: `BatchMemoryManager`",
        each("physical_batch_size", 3),
        cells={
            "two_ranks": Fault(
                "Ranks that cut their batches into unequal numbers of parts wait for each other until the timeout.",
                "Timed out waiting",
            )
        },
        stops=(1, 4, 5, 22),
        replays=False,
    ),
    Row(
        "with_hydra.build",
        "Hydra: `compose`, `instantiate`, `_partial_` optimizers and schedulers",
        each("name", "milestones", "cosine", "one_cycle") | {"by_epochs": {"name": "milestones", "by_epochs": True}},
    ),
    Row(
        "with_torchmetrics.build",
        "torchmetrics: seven wrappers, a collection, arithmetic on metrics",
        each("name", "BootStrapper", "ClasswiseWrapper", "LambdaInputTransformer", "MinMaxMetric", "Running")
        | each("name", "MultioutputWrapper", "MultitaskWrapper", "MetricCollection", "arithmetic"),
    ),
]

GROUPS = {
    "Vision": VISION,
    "Generative models": GENERATIVE,
    "Language": LANGUAGE,
    "Data and graphs": DATA,
    "Others": OTHERS,
}
ROWS = [row for rows in GROUPS.values() for row in rows]
