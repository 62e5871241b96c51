"""d3rlpy trains on a store's episodes, which it holds in memory.

    python examples/with_d3rlpy.py

d3rlpy wants as many actions as observations, and takes no transition from the last row of a truncated episode. So that
row is padded, and no step is lost. An algorithm that reads the next action, as ReBRAC does, would read the padding: for
those, use `rows = steps`. Needs d3rlpy and the extra gym.
"""

import d3rlpy
import gymnasium as gym
import numpy as np

import replaystore as rs


def as_d3rlpy(episode):
    steps = len(episode["rewards"])
    rows = steps if episode["terminated"] else len(episode["observations"])
    actions, rewards = (
        np.pad(episode[name].reshape(steps, -1), [(0, rows - steps), (0, 0)]) for name in ("actions", "rewards")
    )
    observations = episode["observations"][:rows]
    return d3rlpy.dataset.Episode(observations, actions, rewards.astype(np.float32), episode["terminated"])


def main():
    data = rs.gym.collect(gym.make("CartPole-v1", max_episode_steps=20), rs.create(None), episodes=5, seed=0)
    buffer = d3rlpy.dataset.create_infinite_replay_buffer([as_d3rlpy(episode) for episode in data])
    cql = d3rlpy.algos.DiscreteCQLConfig().create()
    cql.fit(buffer, n_steps=10, n_steps_per_epoch=10, logger_adapter=d3rlpy.logging.NoopAdapterFactory())
    print(f"steps={data.num_steps} transitions={buffer.transition_count}")


if __name__ == "__main__":
    main()
