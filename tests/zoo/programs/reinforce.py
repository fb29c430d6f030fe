"""REINFORCE on CartPole, with wrappers that normalize observations and count episodes. Each batch is one episode."""

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import Categorical

import torchsteps as ts
from tests.zoo.program import Program
from tests.zoo.programs.common import train


def episode_loss(policy, env):
    (observation, _), log_probabilities, is_over = env.reset(), [], False
    while not is_over:
        choice = Categorical(logits=policy(torch.as_tensor(observation, dtype=torch.float32)))
        action = choice.sample()
        observation, _, terminated, truncated, info = env.step(action.item())
        log_probabilities.append(choice.log_prob(action))
        is_over = terminated or truncated
    return -torch.stack(log_probabilities).mean() * info["episode"]["r"]


class Play(ts.steps.Train):
    def __init__(self, env):
        super().__init__()
        self.env = env

    def forward(self, policy, _):
        return episode_loss(policy, self.env)


def build():
    env = gym.make("CartPole-v1", max_episode_steps=15)
    env = gym.wrappers.NormalizeObservation(gym.wrappers.RecordEpisodeStatistics(env))
    env.reset(seed=0)
    policy = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.01)

    def plain(ranks):
        for _ in range(2):
            yield {"loss": train(ranks, policy, [None] * 4, optimizer, lambda *_: (episode_loss(policy, env), 1))}

    def pipe(iterate):
        return Play(env) | ts.Optimize(optimizer) | iterate(policy, None, batches=4) | ts.Epoch(2)

    return Program(plain, pipe, lambda: {"policy": policy, "optimizer": optimizer}, samples=None)
