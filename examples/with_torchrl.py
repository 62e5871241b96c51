"""A TorchRL loss trains on replaystore's batches.

    python examples/with_torchrl.py

The loss applies its own gamma for one step, so the sampler's `n_step` stays 1. Needs torchrl and the extra gym.
"""

import torch
from tensordict import TensorDict
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

import replaystore as rs


def as_tensordict(batch):
    after = {
        "observation": batch["next_observations"],
        "reward": batch["rewards"][:, None],
        "terminated": batch["terminations"][:, None],
        "done": (batch["terminations"] | batch["truncations"])[:, None],
    }
    step = {"observation": batch["observations"], "action": batch["actions"], "next": after}
    return TensorDict(step, batch_size=len(batch["rewards"]))


def main():
    data = rs.gym.collect("CartPole-v1", rs.create(None), episodes=5, seed=0)
    loss = DQNLoss(QValueActor(torch.nn.Linear(4, 2), action_space="categorical"), action_space="categorical")
    targets = SoftUpdate(loss, tau=0.005)
    optimizer = torch.optim.Adam(loss.parameters())
    trained = 0
    for batch in rs.torch.loader(rs.Transitions(data), 32, epoch=True):
        step = as_tensordict(batch)
        optimizer.zero_grad()
        loss(step)["loss"].backward()
        optimizer.step()
        targets.step()
        trained += len(step)
    print(f"steps={data.num_steps} transitions={trained}")


if __name__ == "__main__":
    main()
