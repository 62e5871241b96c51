"""Making environments from their ids."""

import difflib
import importlib
import importlib.util
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

import gymnasium
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv

from replaystore.errors import InvalidValueError, MissingExtraError, UnknownNameError
from replaystore.gym._values import has_text

AnyEnv: TypeAlias = "gymnasium.Env[Any, Any] | VectorEnv[Any, Any, Any]"

_ENV_PACKAGES = ("ale_py", "gymnasium_robotics")  # these register their environments when they are imported


def make(env_id: str, *, envs: int = 1, parallel: bool = False, options: Mapping[str, Any] | None = None) -> AnyEnv:
    """`gymnasium.make(env_id, **options)`, or a vector of `envs` such environments, in processes if `parallel`.

    The vector is never a native one, whose spaces and rewards may differ from the single environment's. Its autoreset
    is disabled, so that every episode can be given a seed.
    """
    options = dict(options or {})
    if ":" not in env_id:  # Gymnasium imports the module of "module:Name-v0" itself
        _import_env_packages(env_id)
    try:
        if envs == 1:
            return gymnasium.make(env_id, **options)
        vector_options: dict[str, Any] = {"autoreset_mode": AutoresetMode.DISABLED}
        if parallel:
            with gymnasium.make(env_id, **options) as probe:  # text does not pass through shared memory
                vector_options["shared_memory"] = not has_text(probe.observation_space)
        return gymnasium.make_vec(env_id, envs, "async" if parallel else "sync", vector_options, **options)
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise MissingExtraError(f"The environment {env_id!r} needs something that is not installed: {error}") from error
    except gymnasium.error.UnregisteredEnv as error:
        raise UnknownNameError(f"There is no environment {env_id!r}. {error}{_suggest_ids(env_id)}") from error
    except (gymnasium.error.Error, TypeError) as error:
        raise InvalidValueError(f"Gymnasium cannot make {env_id!r}: {error}") from error


@contextmanager
def open_env(env_id: str, **options: Any) -> Iterator[AnyEnv]:
    """Make an environment, and close it when the block ends."""
    env = make(env_id, **options)
    try:
        yield env
    except BaseException:
        if isinstance(env, AsyncVectorEnv):  # Ctrl-C ends its workers too, and their broken pipes would hide the cause
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                env.close(terminate=True)
            env.closed = True
        raise
    finally:
        env.close()


def _import_env_packages(env_id: str) -> None:
    for package in _ENV_PACKAGES:
        known = any(env_id in (spec.id, spec.id.rpartition("-v")[0]) for spec in gymnasium.registry.values())
        if not known and importlib.util.find_spec(package):
            importlib.import_module(package)


def _suggest_ids(env_id: str) -> str:
    by_lower_case = {name.lower(): name for name in gymnasium.registry}
    if close := difflib.get_close_matches(env_id.lower(), by_lower_case, cutoff=0.8):
        return f" The closest ids are: {', '.join(by_lower_case[name] for name in close)}."
    return (
        ' Robotics environments need pip install ".[robotics]", and Atari games pip install ale-py.'
        " If importing a module registers it, write module:Name-v0."
    )
