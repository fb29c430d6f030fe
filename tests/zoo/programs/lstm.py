"""A word-level LSTM language model, trained by truncated backpropagation through time."""

import torch
from torch import nn

import torchsteps as ts
from tests.zoo.program import Program

WORDS, BPTT = 20, 6


class RNNModel(nn.Module):
    def __init__(self, width=12, layers=2, dropout=0.2):
        super().__init__()
        self.drop = nn.Dropout(dropout)
        self.encoder = nn.Embedding(WORDS, width)
        self.rnn = nn.LSTM(width, width, layers, dropout=dropout)
        self.decoder = nn.Linear(width, WORDS)
        self.decoder.weight = self.encoder.weight

    def forward(self, words, hidden):
        output, hidden = self.rnn(self.drop(self.encoder(words)), hidden)
        return self.decoder(self.drop(output)).view(-1, WORDS), hidden


class Learn(ts.steps.Train):
    hidden = None

    def forward(self, model, words, targets):
        if self.context.progress.batches_processed_this_epoch == 0:
            self.hidden = None
        if self.hidden is not None:
            self.hidden = tuple(part.detach() for part in self.hidden)
        logits, self.hidden = model(words, self.hidden)
        return self.criterion(logits, targets)


class Evaluate(ts.steps.Eval):
    hidden = None
    forward = Learn.forward


class Anneal(ts.Op):
    """Divides the rate by 4 after an epoch that is not the best so far."""

    def __init__(self, optimizer):
        super().__init__()
        self.optimizer = optimizer
        self.best_loss = None

    def forward(self, record):
        if "valid/loss" not in record:
            return
        if self.best_loss is None or record["valid/loss"] < self.best_loss:
            self.best_loss = record["valid/loss"]
        else:
            self.optimizer.param_groups[0]["lr"] /= 4


def chunks(text, batch_size=4):
    source = text.view(batch_size, -1).t().contiguous()
    for start in range(0, len(source) - 1, BPTT):
        length = min(BPTT, len(source) - 1 - start)
        yield source[start : start + length], source[start + 1 : start + 1 + length].reshape(-1)


def build():
    train_text, valid_text = torch.randint(WORDS, (200,)).split([136, 64])
    model, criterion = RNNModel(), nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=20)

    def read(ranks, text):
        hidden, losses = None, []
        for words, targets in ranks.share(chunks(text)):
            logits, hidden = model(words, hidden)
            hidden = tuple(part.detach() for part in hidden)
            loss = criterion(logits, targets)
            if model.training:
                optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.25)
                optimizer.step()
            losses.append((loss.item(), len(targets)))
        return ranks.mean(losses)

    def plain(ranks):
        best_loss = None
        for _ in range(4):
            model.train()
            yield {"train/loss": read(ranks, train_text)}
            model.eval()
            with torch.no_grad():
                loss = read(ranks, valid_text)
            yield {"valid/loss": loss}
            if best_loss is None or loss < best_loss:
                best_loss = loss
            else:
                optimizer.param_groups[0]["lr"] /= 4

    def pipe(iterate):
        learn = Learn(criterion) | ts.Optimize(optimizer, clip_norm=0.25)
        stages = {
            "train": learn | iterate(model, lambda: chunks(train_text)),
            "valid": Evaluate(criterion) | iterate(model, lambda: chunks(valid_text)),
        }
        return stages | ts.Epoch(4) | Anneal(optimizer)

    return Program(plain, pipe, lambda: {"model": model, "optimizer": optimizer})
