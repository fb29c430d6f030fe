"""The data of the part ``resume``: JPEG files that are augmented, and a stream of texts that are tokenized."""

import os
import random

import numpy as np
import torch
from torch.utils.data import Dataset

BATCH_SIZE, WORKERS = 32, 2
_PICTURES, _SIDE, _CROP = 64, 320, 128
_WORDS, _TOKENS, _SHARDS = 200, 256, 8


class Pictures(Dataset):
    """A random crop, flip and brightness, from Python's, NumPy's and torch's generators."""

    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        from PIL import Image

        with Image.open(self.paths[index]) as picture:
            side = random.randrange(_CROP, _SIDE)
            left, top = np.random.randint(_SIDE - side, size=2).tolist()
            crop = picture.resize((_CROP, _CROP), Image.Resampling.BILINEAR, (left, top, left + side, top + side))
        pixels = torch.from_numpy(np.array(crop)).permute(2, 0, 1) / 255
        if torch.rand(()) < 0.5:
            pixels = pixels.flip(2)
        return pixels * (0.8 + 0.4 * torch.rand(())), index


def pictures(folder, batches):
    """Returns a function that makes the dataset. The files are links to a few crops of scikit-learn's two photos."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    photos, paths = load_sample_images().images, [str(folder / f"{n}.jpg") for n in range(batches * BATCH_SIZE)]
    for number, path in enumerate(paths):
        if number < _PICTURES:
            Image.fromarray(photos[number % 2][number : number + _SIDE, 4 * number : 4 * number + _SIDE]).save(path)
        else:
            os.link(paths[number % _PICTURES], path)
    return lambda: Pictures(paths)


def texts(folder, batches):
    """The same for a Hugging Face stream of Parquet files, with words drawn from Python's own help texts."""
    from pydoc_data.topics import topics

    import datasets
    import pyarrow.parquet
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    datasets.disable_progress_bars()
    words, chance = " ".join(topics.values()).split(), random.Random(0)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.train_from_iterator(words, trainers.BpeTrainer(vocab_size=4000, show_progress=False))
    tokenizer.enable_truncation(_TOKENS)
    tokenizer.enable_padding(length=_TOKENS)
    files = [str(folder / f"{shard}.parquet") for shard in range(_SHARDS)]
    for file in files:
        starts = [chance.randrange(len(words) - _WORDS) for _ in range(batches * BATCH_SIZE // _SHARDS)]
        table = pyarrow.table({"text": [" ".join(words[start : start + _WORDS]) for start in starts]})
        pyarrow.parquet.write_table(table, file, row_group_size=256)

    def tokenize(row):
        return {"tokens": torch.tensor(tokenizer.encode(row["text"]).ids)}

    def stream():
        rows = datasets.IterableDataset.from_parquet(files, cache_dir=str(folder))
        return rows.map(tokenize, remove_columns="text")

    return stream
