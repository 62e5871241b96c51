"""Recipes that record datasets from real simulators. Each returns the Dataset; equal arguments give equal episodes.

python datasets/recipes.py half_cheetah --episodes 100
"""

import shutil
from pathlib import Path

import click
import numpy as np

import replaystore as rs
from replaystore import _progress
from replaystore.dataset import staged_writer

RECORDED = Path(__file__).parent / "recorded"


def pendulum(path=RECORDED / "pendulum.zarr", episodes=500, seed=0):
    """Episodes of 200 steps, under random torques."""
    attrs = {
        "description": "Pendulum-v1 under uniformly random torques.",
        "fps": 20,
        "column_names": {"observations": ["cos_angle", "sin_angle", "angular_velocity"], "actions": ["torque"]},
    }
    with staged_writer(path, attrs=attrs) as writer:
        rs.gym.collect("Pendulum-v1", writer, episodes=episodes, seed=seed)
    return rs.open(path)


def fetch_reach(path=RECORDED / "fetch_reach.zarr", episodes=2000, seed=0, infos=("is_success",)):
    """Episodes of 50 steps, by a controller so noisy that it is at its goal only now and then."""
    rng = np.random.default_rng([seed, 1])

    def controller(observation):
        towards_goal = np.append(observation["desired_goal"] - observation["achieved_goal"], 0)  # the gripper is unused
        return np.clip(4 * towards_goal + rng.normal(0, 0.6, 4), -1, 1)

    attrs = {"description": "FetchReach-v4 under a noisy proportional controller.", "fps": 25}
    with staged_writer(path, attrs=attrs) as writer:
        rs.gym.collect("FetchReach-v4", writer, policy=controller, episodes=episodes, seed=seed, infos=infos)
    return rs.open(path)


def half_cheetah(path=RECORDED / "half_cheetah.zarr", episodes=1000, seed=0):
    """Episodes of 1,000 steps, under random torques, with observations rounded to float32."""
    attrs = {"description": "HalfCheetah-v5 under uniformly random torques.", "fps": 20}
    with staged_writer(path, attrs=attrs, dtypes={"observations": "float32"}) as writer:
        rs.gym.collect("HalfCheetah-v5", writer, episodes=episodes, seed=seed)
    return rs.open(path)


RECIPES = {recipe.__name__: recipe for recipe in (pendulum, fetch_reach, half_cheetah)}


@click.command()
@click.argument("recipe", type=click.Choice(list(RECIPES)))
@click.option("--episodes", type=click.IntRange(1), help="How many, if not the recipe's own number.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@click.option("--out", type=click.Path(path_type=Path), help="[default: datasets/recorded/RECIPE.zarr]")
@click.option("--replace", is_flag=True, help="First delete the store that is there.")
def main(recipe, episodes, seed, out, replace):
    """Record one of the datasets."""
    path = out or RECORDED / f"{recipe}.zarr"
    if replace and (path / "zarr.json").is_file():
        shutil.rmtree(path)
    try:
        with _progress.shown():
            click.echo(RECIPES[recipe](path, seed=seed, **({"episodes": episodes} if episodes else {})))
    except rs.ReplayStoreError as error:
        raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    main()
