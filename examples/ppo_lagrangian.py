"""PPO-Lagrangian (Ray et al. 2019) keeps Hopper upright and under a speed limit.

    python examples/ppo_lagrangian.py
    python examples/ppo_lagrangian.py --limit inf    # the baseline: plain PPO

A step faster than 0.75 m/s costs 1, and an episode may cost `--limit` on average. The constrained policy breaks the
limit early in training, and then settles well under it. It is cautious: 200 of its return is Hopper's reward for
staying upright.

Shows two processes that collect into one store, a policy's extra fields, and GAE for rewards and for costs. Needs the
extras robotics and torch.
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import replaystore as rs

COLLECTORS = 2
AIM = 0.8  # the multiplier steers the cost to this share of the limit, since it swings around its aim


class SpeedLimit(gym.Wrapper):
    def step(self, action):
        *result, info = self.env.step(action)
        return *result, info | {"cost": float(info["x_velocity"] > 0.75)}


@cache
def hopper():
    return SpeedLimit(gym.make("Hopper-v5", max_episode_steps=200))


def mlp(inputs, outputs):
    layers = nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))
    nn.init.zeros_(layers[-1].weight)
    return layers


class Agent(nn.Module):
    def __init__(self, inputs=11, actions=3):
        super().__init__()
        self.mean, self.critic = mlp(inputs, actions), mlp(inputs, 2)
        self.log_std = nn.Parameter(torch.full((actions,), -0.5))

    def log_probs(self, means, actions):
        """Up to a constant."""
        return -(((actions - means) / self.log_std.exp()).square() / 2 + self.log_std).sum(-1)

    def values(self, states):
        """Of rewards and of costs."""
        return (30 * self.critic(states)).unbind(-1)

    def loss(self, batch):
        ratios = (self.log_probs(self.mean(batch["observations"]), batch["actions"]) - batch["log_probs"]).exp()
        gain = torch.min(ratios * batch["advantages"], ratios.clamp(0.8, 1.2) * batch["advantages"])
        values, cost_values = self.values(batch["observations"])
        errors = (values - batch["returns"]).square() + (cost_values - batch["cost_returns"]).square()
        return (errors / 30**2 - gain).mean()


@torch.no_grad()
def play(path, agent, normalizer, episodes, seed):
    """Runs in a collector, and returns the ids of the episodes that it appended."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)

    def policy(observation):
        state = torch.from_numpy(normalizer(observation))
        mean, (value, cost_value) = agent.mean(state), agent.values(state)
        action = torch.normal(mean, agent.log_std.exp())
        extras = {"log_probs": agent.log_probs(mean, action), "values": value, "cost_values": cost_value}
        return action.numpy(), {name: tensor.numpy() for name, tensor in extras.items()}

    with rs.append(path, sync=False, val_fraction=0) as writer:
        return rs.gym.collect(hopper(), writer, policy=policy, episodes=episodes, seed=seed, infos=["cost"]).ids


@torch.no_grad()
def with_targets(data, agent, normalizer, multiplier):
    def critic(which, observations):
        return agent.values(torch.from_numpy(normalizer(observations)))[which]

    gae = partial(rs.gae, data, gamma=0.99, lam=0.95, returns="lambda", scale="center")
    gains, returns = gae(last_values=partial(critic, 0))
    harms, cost_returns = gae(rewards="infos/cost", values="cost_values", last_values=partial(critic, 1))
    advantages = gains - multiplier * harms
    return data.assign(advantages=advantages / advantages.std(), returns=returns, cost_returns=cost_returns)


def score(data):
    """The mean return and the mean cost of an episode."""
    return data.table()["return"].mean(), np.mean([episode["infos"]["cost"].sum() for episode in data])


def train(path, pool, seed, rounds, limit, test_episodes):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    agent = Agent()
    optimizer = torch.optim.Adam(agent.parameters(), fused=True)

    def collect(episodes):
        job = partial(play, path, agent, normalizer, max(episodes // COLLECTORS, 1))
        ids = np.concatenate(list(pool.map(job, rng.integers(2**31, size=COLLECTORS).tolist())))
        return rs.open(path).select(ids=ids)  # in this order, whichever collector was quicker

    with rs.create(None) as scratch:
        random = rs.gym.collect(hopper(), scratch, episodes=test_episodes, seed=seed, infos=["cost"])
        normalizer = rs.Normalizer(random.stats(), clip=10)
        print("random return={:.1f} cost={:.1f}".format(*score(random)))

    steps, integral, seen = 0, 0.0, []
    for done in range(rounds):
        data = collect(10)
        steps, (mean_return, cost) = steps + data.num_steps, score(data)
        excess = cost / limit - AIM
        integral = max(integral + 0.05 * excess, 0)
        multiplier = max(integral + 0.3 * excess, 0)
        print(f"steps={steps} return={mean_return:.1f} cost={cost:.1f} multiplier={multiplier:.2f}", flush=True)

        items = rs.Transitions(with_targets(data, agent, normalizer, multiplier), normalize=normalizer, seed=seed)
        optimizer.param_groups[0]["lr"] = 1e-3 * (1 - done / rounds)
        for _ in range(8):
            for batch in rs.torch.loader(items, 256, epoch=True):
                optimizer.zero_grad()
                agent.loss(batch).backward()
                optimizer.step()
        seen.append(data.stats("observations"))
        normalizer = rs.Normalizer(sum(seen), clip=10)
    print("final return={:.1f} cost={:.1f}".format(*score(collect(test_episodes))))


def main(**options):
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(COLLECTORS, context) as pool:
        train(f"{folder}/rollouts.zarr", pool, **options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=40, help="each is 10 episodes, and 8 epochs over them")
    parser.add_argument("--limit", type=float, default=25)
    parser.add_argument("--test-episodes", type=int, default=50)
    main(**vars(parser.parse_args()))
