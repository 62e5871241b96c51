"""DDPG with hindsight (Andrychowicz et al. 2017) teaches a robot arm to reach a point, from sparse rewards.

    python examples/ddpg_hindsight.py
    python examples/ddpg_hindsight.py --no-hindsight

The task is easy enough to learn without hindsight too, in about three times the steps.

Shows a ring buffer, `refresh`, and a running normaliser with clipping. Needs the extras robotics and torch.
"""

import argparse
import copy

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import replaystore as rs

GAMMA = 0.98


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


def features(observations):
    return torch.cat([torch.as_tensor(observations[key]) for key in ("observation", "desired_goal")], -1)


class Agent:
    def __init__(self, inputs, actions):
        self.actor, self.critic = mlp(inputs, actions).append(nn.Tanh()), mlp(inputs + actions, 1)
        self.target_actor, self.target_critic = copy.deepcopy((self.actor, self.critic))
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), 1e-3, fused=True)
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), 1e-3, fused=True)

    def update(self, batch):
        states, next_states = features(batch["observations"]), features(batch["next_observations"])
        with torch.no_grad():
            values = self.target_critic(torch.cat([next_states, self.target_actor(next_states)], -1))[:, 0]
            targets = (batch["rewards"] + batch["discounts"] * values).clamp(-1 / (1 - GAMMA), 0)
        errors = self.critic(torch.cat([states, batch["actions"]], -1))[:, 0] - targets
        descend(self.critic_optimizer, errors.square().mean())
        actions = self.actor(states)
        descend(self.actor_optimizer, actions.square().mean() - self.critic(torch.cat([states, actions], -1)).mean())

    @torch.no_grad()
    def move_targets(self):
        for target, online in (self.target_actor, self.actor), (self.target_critic, self.critic):
            for old, new in zip(target.parameters(), online.parameters(), strict=True):
                old.lerp_(new, 0.2)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def main(seed, cycles, hindsight, test_episodes):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    env = gym.make("gymnasium_robotics:FetchReach-v4")
    agent = Agent(inputs=13, actions=4)

    writer = rs.create(None, keep_steps=4_000, val_fraction=0)
    rs.gym.collect(env, writer, episodes=10, seed=seed)
    relabel = rs.Hindsight(env.unwrapped.compute_reward) if hindsight else None
    replay = rs.Transitions(writer.dataset(), gamma=GAMMA, hindsight=relabel, seed=seed)
    replay.normalizer = rs.Normalizer(replay.stats(), clip_raw=200, min_std=0.01, clip=5)
    batches = iter(rs.torch.loader(replay, 256))

    @torch.no_grad()
    def act(observation):
        return agent.actor(features(replay.normalizer(observation))).numpy()

    def explore(observation):
        return rng.uniform(-1, 1, 4) if rng.random() < 0.3 else rng.normal(act(observation), 0.2).clip(-1, 1)

    def success(episodes):
        with rs.create(None) as scratch:
            played = rs.gym.collect(env, scratch, policy=act, episodes=episodes, seed=draw(), infos=["is_success"])
            return np.mean([episode["infos"]["is_success"][-1] for episode in played])

    def draw():
        return rng.integers(2**31)

    for cycle in range(1, cycles + 1):
        rs.gym.collect(env, writer, policy=explore, episodes=2, seed=draw())
        replay.refresh(renormalize=True)
        for _ in range(40):
            agent.update(next(batches))
        agent.move_targets()
        if cycle % 5 == 0:
            print(f"steps={500 + 100 * cycle} success={success(10):.2f}", flush=True)
    print(f"final success={success(test_episodes):.2f}")
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cycles", type=int, default=60, help="each is 2 episodes and 40 updates")
    parser.add_argument("--hindsight", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--test-episodes", type=int, default=100)
    main(**vars(parser.parse_args()))
