"""Removes redundant Gymnasium wrappers, and refuses those with state across episodes."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.utils.env_checker import data_equivalence

from exjax.errors import InputError

STANDARD_WRAPPERS = wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker
PROBE_STEP_COUNT = 8


def strip_wrappers(instance: Any) -> Any:
    """Removes the outermost time limit and order check, which the adapter applies itself."""
    for wrapper_class in (wrappers.TimeLimit, wrappers.OrderEnforcing):
        if type(instance) is wrapper_class:
            instance = instance.env
    return instance


def list_layers(instance: Any) -> list[Any]:
    """Returns the unwrapped environment, and then its wrappers from the inside out."""
    is_wrapper = isinstance(instance, gymnasium.Wrapper)
    return [*list_layers(instance.env), instance] if is_wrapper else [instance]


def list_custom_wrappers(instance: Any) -> list[int]:
    """Returns the indices in `list_layers` of the wrappers that `gymnasium.make` does not add."""
    layers = list_layers(instance)
    return [
        index for index in range(1, len(layers)) if type(layers[index]) not in STANDARD_WRAPPERS
    ]


def check_wrappers(create_instance: Callable[[], Any], indices: list[int]) -> None:
    """Raises `InputError` if one of the layers at `indices` keeps state across resets.

    Parallel instances, evaluations and resumed runs would each see different values through it.
    """

    def probe_layer(index: int) -> tuple[Any, Any, bool]:
        """Returns a new layer, its first episode, and whether a second one repeats that."""
        with contextlib.closing(create_instance()) as instance:
            layer = list_layers(instance)[index]
            episode = _record_episode(layer)
            return layer, episode, data_equivalence(episode, _record_episode(layer), exact=True)

    for index in indices:
        layer, episode, is_repeatable = probe_layer(index)
        is_normalizer = isinstance(layer, wrappers.NormalizeObservation | wrappers.NormalizeReward)
        # Unseeded noise differs between new instances too, and is not state.
        if (is_normalizer and layer.update_running_mean) or (
            not is_repeatable
            and probe_layer(index - 1)[2]
            and data_equivalence(episode, probe_layer(index)[1], exact=True)
        ):
            raise InputError(
                f"the wrapper {type(layer).__name__} keeps state across episodes, which a run "
                "cannot store or share among instances; remove it"
            )


def _record_episode(layer: Any) -> tuple[Any, ...]:
    """Returns the observations and rewards of a short episode, with a fixed seed and actions."""
    action_space = copy.deepcopy(layer.action_space)
    action_space.seed(0)
    values = [copy.deepcopy(layer.reset(seed=0)[0])]
    for _ in range(PROBE_STEP_COUNT):
        obs, reward, terminated, truncated, _ = layer.step(action_space.sample())
        values += [copy.deepcopy(obs), np.float64(reward)]
        if terminated or truncated:
            break
    return tuple(values)
