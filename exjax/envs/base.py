"""The environment interface."""

import abc
import contextlib
from typing import NamedTuple

import numpy as np

from exjax.envs.coverage import CoverageGrid
from exjax.envs.dataset_conventions import DatasetConventions
from exjax.envs.goal_set import GoalSet
from exjax.envs.goal_task import GoalTask
from exjax.envs.renderer import Renderer
from exjax.envs.return_scoring import ReturnScoring
from exjax.envs.reward_function import RewardFunction
from exjax.envs.spaces import ActionCodec, ObservationCodec
from exjax.envs.wall_map import WallMap
from exjax.types import Array, Key, PyTree, Spec
from exjax.utils.tree_utils import select_tree


class Outcome(NamedTuple):
    """The result of one step. The training loop applies `spec.episode_length` itself."""

    obs: Array
    reward: Array
    terminated: Array  # Whether `obs` is a terminal state, with a value of zero.
    truncated: Array | np.bool_ = np.False_  # Whether the environment's own time limit expired.


class Env(abc.ABC):
    """One environment as pure functions. The training loop vectorizes and resets it.

    A subclass defines `spec`, `reset` and `step`. Every other member is optional.
    """

    spec: Spec
    #: Whether `step` returns a task reward, so that returns are logged and evaluated.
    has_reward: bool = True
    #: If set, episodes and datasets have this reward instead of the one that `step` returns.
    reward_function: RewardFunction | None = None
    #: The simulated duration of one step.
    step_seconds: float = 0.1
    #: Whether `reset` needs a host callback while `step` needs none. The loop then samples start
    #: states ahead of each compiled chunk.
    only_reset_calls_host: bool = False

    # Components. Each serves one feature, and stepping uses none of them.
    bins: CoverageGrid | None = None
    goal_set: GoalSet | None = None
    goal_task: GoalTask | None = None
    wall_map: WallMap | None = None
    frames: Renderer | None = None
    return_scoring: ReturnScoring = ReturnScoring()
    dataset_conventions: DatasetConventions = DatasetConventions()
    #: Convert between vectors and the environment's own values, if it has Gymnasium spaces.
    observation_codec: ObservationCodec | None = None
    action_codec: ActionCodec | None = None
    #: [(low, high), obs_size], the defaults of `coverage.low` and `coverage.high`.
    observation_bounds: np.ndarray | None = None
    #: The same task on embodiments that are used only for evaluation.
    held_out: Env | None = None

    # What identifies an instance, besides its name and options.
    #: The name of the physics back end, if there is a choice.
    physics: str | None = None
    #: The text of the user's file that defines the environment. A run stores a copy.
    source: str | None = None
    #: A hashable value that changes when the code behind the environment's name does.
    definition: object = None

    @abc.abstractmethod
    def reset(self, key: Key) -> tuple[PyTree, Array]:
        """Returns a start state and its observation."""

    @abc.abstractmethod
    def step(self, state: PyTree, action: Array) -> tuple[PyTree, Outcome]:
        """Applies one `action` in [-1, 1]. A stochastic environment keeps a key in `state`."""

    def reset_initial(self, key: Key, index: Array) -> tuple[PyTree, Array]:
        """Returns the first start of parallel copy `index`. Override it if copies should differ."""
        return self.reset(key)

    def reset_if(
        self, should_reset: Array, state: PyTree, obs: Array, key: Key
    ) -> tuple[PyTree, Array]:
        """Returns a new start if `should_reset`, and otherwise `(state, obs)`."""
        return select_tree(should_reset, self.reset(key), (state, obs))

    def extras(self, state: PyTree) -> dict[str, Array]:
        """Returns the arrays that the replay buffer stores with the observation of `state`."""
        return {}

    def infos(self, state: PyTree) -> dict[str, Array]:
        """Returns the arrays that a rollout stores so that `state` can be reconstructed."""
        return {}

    def position(self, obs: Array) -> Array:
        """Maps [..., obs_size] to the [..., (x, y)] that `bins`, goals and figures use."""
        return obs[..., :2]

    def check_machine(self) -> None:  # noqa: B027
        """Raises `InputError` if this machine lacks something that `reset` or `step` needs."""

    def release_states(self, states: PyTree) -> None:  # noqa: B027
        """Frees the host resources of `states`, which will not be stepped again."""

    def open_resources(self) -> contextlib.AbstractContextManager[None]:
        """Returns a reentrant context that closes the host's simulators when it exits."""
        return contextlib.nullcontext()
