"""Deep Q-learning on CartPole. Each batch is one move in the environment and one update from the replay buffer."""

import copy
import random
from collections import deque, namedtuple

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import torchsteps as ts
from tests.zoo.program import Program

Transition = namedtuple("Transition", "observation action reward next_observation terminated")
BATCH_SIZE, GAMMA, TARGET_EVERY, MOVES = 8, 0.99, 7, 25


class ReplayBuffer:
    def __init__(self, capacity):
        self.memory = deque(maxlen=capacity)

    def __len__(self):
        return len(self.memory)

    def push(self, *transition):
        self.memory.append(Transition(*transition))

    def sample(self, size):
        columns = zip(*random.sample(self.memory, size), strict=True)
        return Transition(*(torch.as_tensor(np.array(column)) for column in columns))


class Agent:
    def __init__(self, env, buffer):
        self.env, self.buffer = env, buffer
        self.observation, _ = env.reset(seed=0)
        env.action_space.seed(0)
        self.epsilon = 1.0
        self.episode_return, self.returns = 0.0, []

    @torch.no_grad()
    def play(self, network):
        if random.random() < self.epsilon:
            action = int(self.env.action_space.sample())
        else:
            action = int(network(torch.as_tensor(self.observation)).argmax())
        self.epsilon = max(0.05, self.epsilon * 0.98)
        observation, reward, terminated, truncated, _ = self.env.step(action)
        self.buffer.push(self.observation, action, reward, observation, terminated)
        self.observation = observation
        self.episode_return += reward
        if terminated or truncated:
            self.returns.append(self.episode_return)
            self.episode_return = 0.0
            self.observation, _ = self.env.reset()


def td_loss(network, target, batch):
    with torch.no_grad():
        future = target(batch.next_observation).amax(dim=1) * ~batch.terminated
    values = network(batch.observation).gather(1, batch.action[:, None]).squeeze(1)
    return nn.functional.smooth_l1_loss(values, batch.reward.float() + GAMMA * future)


class DQN(ts.steps.Train):
    def __init__(self, agent, target):
        super().__init__()
        self.agent, self.target = agent, target
        self.updates = 0

    def forward(self, network, _):
        self.agent.play(network)
        if len(self.agent.buffer) < BATCH_SIZE:
            return ts.NOTHING
        if self.updates % TARGET_EVERY == 0:
            self.target.load_state_dict(network.state_dict())
        self.updates += 1
        return td_loss(network, self.target, self.agent.buffer.sample(BATCH_SIZE))


def build():
    # A short limit, so that some episodes are cut off and others fail.
    agent = Agent(gym.make("CartPole-v1", max_episode_steps=16), ReplayBuffer(40))
    network = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
    optimizer = torch.optim.AdamW(network.parameters(), lr=0.01, amsgrad=True)
    target = copy.deepcopy(network)

    def plain(ranks):
        updates = 0
        for _ in range(3):
            losses = []
            for _ in ranks.share([None] * MOVES):
                agent.play(network)
                if len(agent.buffer) < BATCH_SIZE:
                    continue
                if updates % TARGET_EVERY == 0:
                    target.load_state_dict(network.state_dict())
                updates += 1
                loss = td_loss(network, target, agent.buffer.sample(BATCH_SIZE))
                optimizer.zero_grad()
                loss.backward()
                ranks.average(optimizer, BATCH_SIZE)
                nn.utils.clip_grad_value_(network.parameters(), 100)
                optimizer.step()
                losses.append((loss.item(), BATCH_SIZE))
            yield {"loss": ranks.mean(losses)}

    def pipe(iterate):
        learn = DQN(agent, target) | ts.Optimize(optimizer, clip_value=100)
        return learn | iterate(network, None, batches=MOVES) | ts.Epoch(3)

    def state():
        return {
            "networks": [network, target],
            "optimizer": optimizer,
            "buffer": [agent.buffer.memory, agent.buffer.memory.maxlen],
            "agent": [agent.observation, agent.epsilon, agent.episode_return, agent.returns],
            "env": [agent.env.unwrapped.state, agent.env.np_random, agent.env.action_space.np_random],
        }

    return Program(plain, pipe, state, samples=None)
