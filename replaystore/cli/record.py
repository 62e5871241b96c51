"""`replaystore record`."""

import ast
import importlib
import json
import math
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import click

import replaystore as rs
from replaystore._messages import counted
from replaystore.cli import _options
from replaystore.errors import InvalidValueError


@click.command("record")
@click.argument("env_id")
@click.argument("store", type=click.Path(), callback=_options.store_folder)
@click.option("--episodes", type=click.IntRange(1), help="Record this many whole episodes.  [default: 10]")
@click.option("--steps", type=click.IntRange(1), help="Or record exactly this many steps.")
@click.option("--seed", type=click.IntRange(0), help="Fix the resets and random actions. Change it to append.")
@click.option("--envs", type=click.IntRange(1, 4096), default=1, help="Step this many environments together.")
@click.option("--parallel", is_flag=True, help="Run each of --envs in its own process.")
@click.option(
    "--policy",
    metavar="MODULE:FUNCTION",
    help="Maps observations to actions; MODULE may be a .py file.  [default: random]",
)
@click.option("--info", "infos", metavar="KEY[=DEFAULT]", multiple=True, help="Store this key of each step's info.")
@click.option("--env-option", "options", metavar="NAME=VALUE", multiple=True, help="An argument for gymnasium.make.")
@click.option("--val-fraction", type=click.FloatRange(0, 1), help="The share of episodes in val.  [default: 0.1]")
@_options.compression("[default: auto]")
@click.option("--append", is_flag=True, help="Add to the store if there is one.")
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
def command(
    env_id: str,
    store: Path,
    episodes: int | None,
    steps: int | None,
    seed: int | None,
    envs: int,
    parallel: bool,
    policy: str | None,
    infos: Sequence[str],
    options: Sequence[str],
    val_fraction: float | None,
    compression: Any,
    append: bool,
    as_json: bool,
) -> None:
    """Record episodes of a Gymnasium environment.

    With --envs above 1, the policy is given a batch of observations, and returns a batch of actions. For your own
    environment, write module:Name-v0, where importing the module registers it. Ctrl-C keeps every finished episode.

    \b
    Examples:
      replaystore record Pendulum-v1 pendulum.zarr --episodes 100 --seed 0
      replaystore record FetchReach-v4 reach.zarr --policy agent:act --info is_success
    """
    if episodes and steps:
        raise click.UsageError("Give --episodes or --steps, not both.")
    from replaystore.gym import _making, collect

    sys.path.insert(0, str(Path.cwd()))  # for the modules of --policy and of an ENV_ID such as module:Name-v0
    act = None if policy is None else _import_policy(policy)
    given = {"val_fraction": val_fraction, "compression": compression}
    with (
        _making.open_env(env_id, envs=envs, parallel=parallel, options=_parse_pairs(options)) as env,
        _open_writer(store, append, {name: value for name, value in given.items() if value is not None}) as writer,
    ):
        episodes = None if steps else episodes or 10
        new = collect(env, writer, policy=act, episodes=episodes, steps=steps, seed=seed, infos=_parse_pairs(infos))
        total = len(writer.dataset())
        table = new.table()
        mean_return = float(table["return"].mean())
        if len(new) and "env_id" in table["metadata"].iloc[0]:
            other = f"{new.attrs['env'].get('id')!r:.80}"
            click.echo(f"{store} was made for another environment, {other}, and now holds both.", err=True)
    if as_json:
        summary = {"store": str(store), "episodes": len(new), "steps": new.num_steps, "episodes_in_store": total}
        click.echo(json.dumps(summary | {"mean_return": mean_return if math.isfinite(mean_return) else None}))
    else:
        click.echo(
            f"Recorded {counted(len(new), 'episode')} of {env_id} ({counted(new.num_steps, 'step')}, mean return "
            f"{mean_return:,.2f}). {store} holds {counted(total, 'episode')}."
        )


@contextmanager
def _open_writer(store: Path, append: bool, options: dict[str, Any]) -> Iterator["rs.Writer"]:
    """Open a writer. After a failure, say what was kept, or remove an empty new store so that a retry works."""
    from replaystore.storage.format import root

    if not append and (store / root.KEY).exists():
        raise InvalidValueError(f"{store} already holds a store. Add to it with --append, or choose another path.")
    is_new = not append and not store.exists()
    writer = (rs.append if append else rs.create)(store, **options)
    first_version = rs.open(store).version
    try:
        with writer:
            yield writer
    except BaseException:
        data = rs.open(store)
        if len(data) and data.version != first_version:
            click.echo(f"Stopped early. {store} holds {counted(len(data), 'episode')}; --append adds more.", err=True)
        elif is_new and not len(data):
            shutil.rmtree(store)
        raise


def _import_policy(name: str) -> Callable[[Any], Any]:
    """Import the function that "module:function" names. "folder/module.py:object.method" works too."""
    module, _, attributes = name.rpartition(":")
    if module.endswith(".py"):
        sys.path.insert(0, str(Path(module).parent.resolve()))
        module = Path(module).stem
    if not module or not attributes or module.startswith("."):
        raise InvalidValueError(f"--policy must be MODULE:FUNCTION, such as agent:act, not {name!r}.")
    try:
        found: Any = importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InvalidValueError(
            f"--policy {name} needs the module {error.name!r}, which is neither in the current folder nor installed."
        ) from error
    for attribute in attributes.split("."):
        found = getattr(found, attribute, None)
    if not callable(found):
        raise InvalidValueError(f"--policy {name} names no function: check that {module} defines {attributes}.")
    function: Callable[[Any], Any] = found
    return function


def _parse_pairs(items: Sequence[str]) -> dict[str, Any]:
    """Parse NAME=VALUE items. A value is read as JSON or as a Python literal if possible, and otherwise as text.

    >>> _parse_pairs(["g=9.8", "slippery=False", "lit=true", "mode=dense", "cost"])
    {'g': 9.8, 'slippery': False, 'lit': True, 'mode': 'dense', 'cost': None}
    """
    pairs: dict[str, Any] = {}
    for item in items:
        name, equals, text = item.partition("=")
        pairs[name] = text if equals else None
        for parse in (ast.literal_eval, json.loads):
            with suppress(SyntaxError, ValueError):
                pairs[name] = parse(text)
    return pairs
