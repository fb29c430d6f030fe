"""Training with JAX and optax, from the same weights and in the same order. A step is one ``jit`` call."""

import os

os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

from .outcomes import Outcome
from .timing import timed
from .train_by_hand import loader_order

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_cpu_enable_async_dispatch", False)  # One thread, as all others have.


def _network(weights, inputs, activation):
    for number in range(0, len(weights), 2):
        inputs = (activation(inputs) if number else inputs) @ weights[number] + weights[number + 1]
    return inputs


def _classify(weights, inputs, labels):
    logits = _network(weights, inputs, jax.nn.relu)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), (logits.argmax(1) == labels).sum()


def _residual(weights, points):
    slope = jax.grad(lambda points: _network(weights, points, jnp.tanh).sum())
    return jnp.square(jax.grad(lambda points: slope(points).sum())(points) + jnp.sin(points)).mean(), 0


class Jax:
    def __init__(self, task):
        self.task, self.optimizer = task, optax.adam(1e-3)
        self.data = [jnp.asarray(tensor.numpy()) for tensor in task.dataset.tensors]

        def step(weights, state, sums, data, rows):
            loss = _residual if task.is_physics else _classify
            (value, correct), gradients = jax.value_and_grad(loss, has_aux=True)(weights, *(x[rows] for x in data))
            updates, state = self.optimizer.update(gradients, state)
            return optax.apply_updates(weights, updates), state, sums + jnp.array([value * len(rows), correct])

        self.step = jax.jit(step, donate_argnums=(0, 1, 2))

    def __call__(self):
        model = self.task.model()
        took, (weights, sums) = timed(self._train, [jnp.array(x.detach().numpy().T) for x in model.parameters()])
        for parameter, trained in zip(model.parameters(), weights, strict=True):
            parameter.data = torch.from_numpy(np.array(trained).T)
        return took, Outcome.of(model, dict(zip(["loss", "accuracy"][: 2 - self.task.is_physics], sums, strict=False)))

    def _train(self, weights):
        state, count, size = self.optimizer.init(weights), len(self.task.dataset), self.task.batch_size
        for _ in range(self.task.epochs):
            order, sums = loader_order(count).numpy().astype(np.int32), jnp.zeros(2)
            for first in range(0, count, size):
                weights, state, sums = self.step(weights, state, sums, self.data, order[first : first + size])
            means = np.array(sums) / count
        return jax.block_until_ready(weights), means
