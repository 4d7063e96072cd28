"""A placeholder for a stored run's environment that cannot be built."""

from exjax.envs.base import Env, Outcome
from exjax.errors import InputError
from exjax.types import Array, Key, PyTree, Spec


class UnavailableEnv(Env):
    """Has the stored `spec`. Any other use raises `InputError` with `reason`."""

    def __init__(self, spec: Spec, reason: str) -> None:
        self.spec, self.reason = spec, reason

    def reset(self, key: Key) -> tuple[PyTree, Array]:
        raise InputError(self.reason)

    def step(self, state: PyTree, action: Array) -> tuple[PyTree, Outcome]:
        raise InputError(self.reason)
