"""Proximal policy optimization on a vector of CartPoles. Each epoch is one rollout and a few passes over it."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

import torchsteps as ts
from tests.zoo.program import Program
from tests.zoo.programs.common import Learn, train

ENVS, STEPS, MINIBATCH, PASSES, ROLLOUTS = 3, 12, 12, 2, 4
RATE, GAMMA, LAMBDA, CLIP = 0.01, 0.99, 0.95, 0.2


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))
        self.critic = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))

    def forward(self, observations):
        return Categorical(logits=self.actor(observations)), self.critic(observations).squeeze(-1)


class Rollout:
    def __init__(self, envs):
        self.envs = envs
        self.next_observation = torch.as_tensor(envs.reset(seed=0)[0], dtype=torch.float32)
        self.observations = torch.zeros(STEPS, ENVS, 4)
        self.actions = torch.zeros(STEPS, ENVS, dtype=torch.long)
        self.log_probs, self.rewards, self.dones, self.values = (torch.zeros(STEPS, ENVS) for _ in range(4))
        self.global_step = 0
        self.episode_returns = []

    @torch.no_grad()
    def collect(self, agent):
        for t in range(STEPS):
            self.global_step += ENVS
            policy, self.values[t] = agent(self.next_observation)
            action = policy.sample()
            self.observations[t], self.actions[t] = self.next_observation, action
            self.log_probs[t] = policy.log_prob(action)
            observation, reward, terminated, truncated, info = self.envs.step(action.numpy())
            self.rewards[t], self.dones[t] = torch.as_tensor(reward), torch.as_tensor(terminated | truncated)
            self.next_observation = torch.as_tensor(observation, dtype=torch.float32)
            if "final_info" in info:
                self.episode_returns += info["final_info"]["episode"]["r"][info["_final_info"]].tolist()
        self.advantages = torch.zeros_like(self.rewards)
        next_value, advantage = agent(self.next_observation)[1], 0
        for t in reversed(range(STEPS)):
            goes_on = 1 - self.dones[t]
            delta = self.rewards[t] + GAMMA * next_value * goes_on - self.values[t]
            self.advantages[t] = advantage = delta + GAMMA * LAMBDA * goes_on * advantage
            next_value = self.values[t]
        self.returns = self.advantages + self.values

    def minibatches(self):
        columns = self.observations, self.actions, self.log_probs, self.advantages, self.returns
        order = np.arange(STEPS * ENVS)
        for _ in range(PASSES):
            np.random.shuffle(order)
            for start in range(0, len(order), MINIBATCH):
                yield [column.flatten(0, 1)[order[start : start + MINIBATCH]] for column in columns]


class Collect(ts.steps.Eval):
    def __init__(self, rollout):
        super().__init__()
        self.rollout = rollout

    def forward(self, agent, _):
        self.rollout.collect(agent)


def clipped_loss(agent, batch):
    observations, actions, old_log_probs, advantages, returns = batch
    policy, values = agent(observations)
    ratio = (policy.log_prob(actions) - old_log_probs).exp()
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    policy_loss = torch.max(-advantages * ratio, -advantages * ratio.clamp(1 - CLIP, 1 + CLIP)).mean()
    return policy_loss + 0.25 * (values - returns).square().mean() - 0.01 * policy.entropy().mean(), len(actions)


def make_env():
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1", max_episode_steps=20))
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(env), gamma=GAMMA)


def build(own_stage=True, processes=False):
    """Without ``own_stage``, the data function collects the rollout."""
    vector = gym.vector.AsyncVectorEnv if processes else gym.vector.SyncVectorEnv
    envs = vector([make_env] * ENVS, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    agent, rollout = Agent(), Rollout(envs)
    optimizer = torch.optim.Adam(agent.parameters(), lr=RATE, eps=1e-5)

    def set_rate(rollouts_done):
        optimizer.param_groups[0]["lr"] = RATE * (1 - rollouts_done / ROLLOUTS)

    def plain(ranks):
        for done in range(ROLLOUTS):
            for _ in ranks.share([None]):
                rollout.collect(agent)
            yield {"train/loss": train(ranks, agent, rollout.minibatches(), optimizer, clipped_loss, clip_norm=0.5)}
            set_rate(done + 1)

    def pipe(iterate):
        def collect_and_split():
            rollout.collect(agent)
            yield from rollout.minibatches()

        def anneal(record):
            set_rate(record.epoch + 1)

        learn = Learn(clipped_loss) | ts.Optimize(optimizer, clip_norm=0.5)
        if own_stage:
            stages = {
                "collect": Collect(rollout) | iterate(agent, None, batches=1),
                "train": learn | iterate(agent, rollout.minibatches),
            }
        else:
            stages = {"train": learn | iterate(agent, collect_and_split)}
        return stages | ts.Epoch(ROLLOUTS) | anneal

    def state():
        return {
            "agent": agent,
            "optimizer": optimizer,
            "rollout": {name: value for name, value in vars(rollout).items() if name != "envs"},
            "envs": [envs.get_attr("state"), envs.get_attr("np_random")],
            "statistics": [vars(rms) for name in ("obs_rms", "return_rms") for rms in envs.get_attr(name)],
        }

    return Program(plain, pipe, state, samples=None)
