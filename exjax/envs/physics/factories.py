"""Factories of the tasks on Gymnasium's and gymnasium-robotics' models."""

import functools
from typing import Any

from exjax.envs.physics import antmaze, kitchen, locomotion
from exjax.envs.physics.base import Physical
from exjax.errors import InputError

D4RL: dict[str, Any] = {
    "halfcheetah": locomotion.D4RLHalfCheetah,
    "hopper": locomotion.D4RLHopper,
    "walker2d": locomotion.D4RLWalker,
    "antmaze-medium": antmaze.D4RLAntMazeMedium,
    "antmaze-large": antmaze.D4RLAntMazeLarge,
    "kitchen-partial": functools.partial(kitchen.D4RLKitchen, "partial"),
    "kitchen-mixed": functools.partial(kitchen.D4RLKitchen, "mixed"),
}


def make_gym(
    name: str,
    physics: str | None = None,
    num_envs: int = 1,
    bin_size: float = 1.0,
    sum_contact_margins: bool | None = None,
) -> Physical:
    task_class = {"ant": locomotion.Ant, "halfcheetah": locomotion.HalfCheetah}[name]
    return task_class(
        physics=physics,
        num_envs=num_envs,
        bin_size=bin_size,
        sum_contact_margins=sum_contact_margins,
    )


def make_antmaze(
    name: str,
    physics: str | None = None,
    num_envs: int = 1,
    bin_size: float = 1.0,
    sum_contact_margins: bool | None = None,
) -> Physical:
    task_class = {"large": antmaze.AntMazeLarge, "ultra": antmaze.AntMazeUltra}[name]
    return task_class(
        bin_size, physics=physics, num_envs=num_envs, sum_contact_margins=sum_contact_margins
    )


def make_d4rl(
    name: str, physics: str | None, num_envs: int, bin_size: float | None, **options: Any
) -> Physical:
    if name.startswith("antmaze"):
        return D4RL[name](bin_size or 1.0, physics=physics, num_envs=num_envs, **options)
    if bin_size:
        raise InputError(f"d4rl:{name} has no setting 'bin_size'")
    return D4RL[name](physics=physics, num_envs=num_envs, **options)
