"""Recognises the usual names of columns, and finds the columns that a user selects by name, pattern or position."""

import difflib
import fnmatch
import functools
import re
import shlex
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from replaystore._nesting import is_under
from replaystore.errors import InvalidTypeError, InvalidValueError, OutOfRangeError, UnknownNameError
from replaystore.formats.log import listed
from replaystore.formats.source import naturally

_EPISODE_NAMES = ("episode", "episode_id", "episode_ids", "episode_index", "episode_number")
USUAL_NAMES = {  # field or role -> its usual names, in order of preference
    "observations": ("observations", "observation", "obs", "obs_old", "states", "state"),
    "actions": ("actions", "action", "acts", "act", "acs"),
    "rewards": ("rewards", "reward", "rews", "rew"),
    "terminated": ("terminated", "terminations", "termination", "terminals", "terminal", "is_terminal", "terminateds"),
    "truncated": ("truncated", "truncations", "truncation", "timeouts", "timeout", "truncateds"),
    "done": ("done", "dones", "is_last", "episode_terminals"),
    "first": ("episode_starts", "episode_start", "is_first"),
    "episode": (*_EPISODE_NAMES, "eps_id", "traj_id", "trajectory_id"),
    "split": ("split",),
}
_SUCCESSORS = {"obs": "new_obs", "obs_old": "obs_new"}  # as RLlib and imitation name the next observation
_CLOCK_NAMES = re.compile(r"((time_?)?step(_index|_number)?|frame_index|transition_number|time(_?stamp)?)(_?[(\[].*)?")


@functools.lru_cache(4096)
def normalize(name: str) -> str:
    """Normalise the case and the word separators of `name`.

    >>> normalize(" Episode  ID"), normalize("episode-id")
    ('episode_id', 'episode_id')
    """
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def is_clock(key: str) -> bool:
    """Whether a column's name says that it counts steps or time. A capital T is as often a temperature.

    >>> [key for key in ("t", "T", "Time (sec)", "timestep", "step_size") if is_clock(key)]
    ['t', 'Time (sec)', 'timestep']
    """
    return key == "t" or bool(_CLOCK_NAMES.fullmatch(normalize(key)))


def usual_meaning(keys: Collection[str]) -> dict[str, str]:
    """Field or role -> key, for the keys and groups of keys that have a usual name.

    >>> usual_meaning(["obs/arm", "obs/camera", "Reward", "speed"])
    {'observations/arm': 'obs/arm', 'observations/camera': 'obs/camera', 'rewards': 'Reward'}
    """
    tops = {normalize(key.partition("/")[0]): key.partition("/")[0] for key in keys}
    meaning: dict[str, str] = {}
    for target, spellings in USUAL_NAMES.items():
        if top := next((tops[spelling] for spelling in spellings if spelling in tops), None):
            meaning |= {target + key[len(top) :]: key for key in keys if is_under(key, top)}
    return meaning


def numbered_columns(keys: Collection[str]) -> dict[str, list[str]]:
    """The keys that end in a number, by what comes before it.

    >>> numbered_columns(["obs_10", "obs_2", "act[0]", "reward"])
    {'obs': ['obs_2', 'obs_10'], 'act': ['act[0]']}
    """
    vectors: dict[str, list[str]] = {}
    for key in keys:
        if numbered := re.fullmatch(r"(.*?)[\s_.\[-]*\d+\]?", key):
            vectors.setdefault(numbered[1], []).append(key)
    return {stem: sorted(members, key=naturally) for stem, members in vectors.items()}


def usual_successors(keys: Collection[str]) -> dict[str, str]:
    """Key -> the key that holds its value one step later, for the usual names other than "next_" and the key.

    >>> usual_successors(["obs/arm", "new_obs/arm", "obs_0", "new_obs_0", "obs_1"])
    {'obs/arm': 'new_obs/arm', 'obs_0': 'new_obs_0'}
    """
    known = set(keys)
    found: dict[str, str] = {}
    for now, later in _SUCCESSORS.items():
        renamed = {key: later + key.removeprefix(now) for key in keys if key.startswith(now)}
        found |= {key: other for key, other in renamed.items() if other in known}
    return found


def select(target: str, wanted: Any, keys: Sequence[str]) -> dict[str, str | list[str]]:
    """Resolve `columns={target: wanted}` to one key, a group of keys, or a list of keys to stack into a vector.

    >>> select("actions", "u*", ["x", "u2", "u10"]), select("actions", 0, ["x"]), select("goal", "g", ["g/x"])
    ({'actions': ['u2', 'u10']}, {'actions': 'x'}, {'goal/x': 'g/x'})
    """
    if wanted is None or (isinstance(wanted, str) and not wanted):
        return {}
    if isinstance(wanted, str) and wanted not in keys and (group := [key for key in keys if is_under(key, wanted)]):
        return {target + key[len(wanted) :]: key for key in group}
    if isinstance(wanted, str | int | np.integer):
        return {target: _find(target, wanted, keys)}
    if not isinstance(wanted, Collection) or not all(isinstance(item, str | int | np.integer) for item in wanted):
        raise InvalidTypeError(f"columns[{target!r}] must be names, patterns or positions, not {wanted!r:.80}.")
    found = [key for item in wanted for key in as_list(_find(target, item, keys))]
    return {target: found} if found else {}


def is_step_field(path: str) -> bool:
    """Whether a field is an action or the reward, which have no value after an episode's last step."""
    return is_under(path, "actions") or path == "rewards"


def as_list(keys: str | list[str]) -> list[str]:
    return [keys] if isinstance(keys, str) else keys


def no_observations_error(keys: Sequence[str]) -> InvalidValueError:
    """The error for a source in which no name identifies the observations. It suggests a command."""
    stems = [re.sub(r"(\[.*|\d+\D*)$", "", key) for key in keys]
    known = usual_meaning(keys)
    families = [stem for stem in dict.fromkeys(stems) if stem and stems.count(stem) > 1]
    action_stems = [stem for stem in families if re.match(r"act|u_?$|a_?$|control", normalize(stem))]
    observation_stems = [stem for stem in families if re.match(r"obs|state|s_?$|x_?$", normalize(stem))]
    columns = {"observations": observation_stems[0] + "*" if observation_stems else "NAME,NAME"}
    if "actions" not in known:
        columns["actions"] = action_stems[0] + "*" if action_stems else "NAME,NAME"
    flags = " ".join(f"--column {shlex.quote(ascii(f'{field}={text}')[1:-1])}" for field, text in columns.items())
    table = "\n".join(f"  {position:>3}  {key!r:.80}" for position, key in enumerate(keys[:200]))
    return InvalidValueError(
        f"Nothing says which of these {len(keys)} columns are the observations:\n{table}\n"
        "Give names, patterns or positions, and likewise for rewards, episode, terminated and truncated:\n"
        f"  replaystore convert SOURCE STORE {flags}\n"
        f"In Python: columns={columns!r}"
    )


def _find(target: str, wanted: Any, keys: Sequence[str]) -> str | list[str]:
    if not isinstance(wanted, str):
        if not -len(keys) <= wanted < len(keys):
            raise OutOfRangeError(f"{target} asks for column {wanted}, but they are numbered 0 to {len(keys) - 1}.")
        return keys[int(wanted)]
    if wanted in keys:
        return wanted
    if len(similar := [key for key in keys if normalize(key) == normalize(wanted)]) == 1:
        return similar[0]
    if re.fullmatch(r"-?[0-9]{1,9}", wanted.strip()):
        return _find(target, int(wanted), keys)
    if (span := re.fullmatch(r"([0-9]{1,9}):([0-9]{1,9})", wanted.strip())) and int(span[1]) < int(span[2]):
        return [str(_find(target, position, keys)) for position in range(int(span[1]), int(span[2]))]
    pattern = normalize(wanted).replace("[", "[[]")  # brackets are common in names, so they match literally
    if found := [key for key in keys if fnmatch.fnmatchcase(normalize(key), pattern)]:
        numbered = len({re.sub(r"\d+", "", normalize(key)) for key in found}) == 1
        return sorted(found, key=lambda key: naturally(normalize(key))) if numbered else found
    if "," in wanted:
        return [key for item in wanted.split(",") for key in as_list(_find(target, item, keys))]
    close = difflib.get_close_matches(wanted, keys, n=1)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    raise UnknownNameError(f"No column matches {wanted!r}, asked for as {target}. {hint}There are: {listed(keys, 60)}.")
