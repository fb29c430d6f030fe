"""The stand-in's generators, and the dropout of its ``nn.RNN``, which is like cuDNN's.

cuDNN keeps a state for the dropout between an RNN's layers, which no call can read. It is seeded from the device's
generator at the first use after that has been seeded or given a state, even the one that it had. See
``get_dropout_state`` in ATen's ``cudnn/RNN.cpp``, and ``CUDAGeneratorImpl.cpp``.
"""

import torch


class Generator:
    def __init__(self, numbers):
        self.numbers = numbers
        self.of_rnns = None

    def get_state(self):
        return self.numbers.get_state()

    def set_state(self, state):
        self.numbers.set_state(state)
        self.of_rnns = None

    def manual_seed(self, seed):
        self.numbers.manual_seed(seed)
        self.of_rnns = None

    def graphsafe_get_state(self):
        """Another generator over the same state."""
        return Generator(self.numbers)


generators = [Generator(torch.Generator()), Generator(torch.Generator())]


def _dropout(values, share):
    generator = generators[values.device.index]
    if generator.of_rnns is None:
        seed = torch.empty((), dtype=torch.long, device=values.device).random_().item()
        generator.of_rnns = torch.Generator().manual_seed(seed)
    is_kept = torch.rand(values.shape, generator=generator.of_rnns, device="cpu") >= share
    return values * is_kept.to(values.device) / (1 - share)


def rnn_like_cudnn(values, hidden, weights, has_biases, layers, dropout, train, bidirectional, batch_first):
    one_layer = torch.ops.aten.rnn_tanh.input.decompose
    count, finals = len(weights) // layers, []
    for layer, start in enumerate(hidden.chunk(layers)):
        if layer and train and dropout:
            values = _dropout(values, dropout)
        own = weights[layer * count : (layer + 1) * count]
        values, final = one_layer(values, start, own, has_biases, 1, 0.0, train, bidirectional, batch_first)
        finals.append(final)
    return values, torch.cat(finals)
