"""The interfaces of policies and agents, as the training loops use them."""

import abc
from typing import Annotated, Any, ClassVar

from annotated_types import Ge
from flax import struct

from exjax.data.buffer import Buffer
from exjax.errors import InputError
from exjax.settings import STATIC, Count, Settings
from exjax.types import Array, Key, Metrics, PyTree, Spec

BatchSize = Annotated[Count, Ge(2)]
Recency = Annotated[float, Ge(1), STATIC]


class Policy(Settings, abc.ABC):
    """Selects actions in episodes.

    `begin_episode` and `act` handle one environment, and the loop maps them over many. The carry is
    the state within an episode, such as a skill, a goal or a switch time.
    """

    def begin_episode(self, state: Any, buffer: Buffer | None, key: Key) -> PyTree:
        """Returns a new episode's carry. `buffer` is None for a run's first episodes."""
        return {}

    @abc.abstractmethod
    def act(
        self, state: Any, carry: PyTree, obs: Array, key: Key, explore: bool
    ) -> tuple[Array, PyTree]:
        """Returns an action in [-1, 1] and the next carry. `explore` may be traced."""

    def step_extras(self, carry: PyTree) -> dict[str, PyTree]:
        """Returns the values to store with each step, from the `carry` that `act` returned."""
        return {}

    def episode_extras(self, carry: PyTree) -> dict[str, PyTree]:
        """Returns the values to store once per episode."""
        return {}

    def get_ablations(self) -> dict[str, Policy]:
        """Returns copies with one component disabled, by name. All get the same evaluation keys."""
        return {}


class GoalConditionedPolicy(Policy):
    """A policy for episodes with a given goal, which `episode_extras` stores as `goal`."""

    @abc.abstractmethod
    def init_goal_carry(self, state: Any, goal: Array) -> PyTree:
        """Returns the initial carry of an episode with `goal`."""


class Agent(Policy):
    """A trainable policy. It holds only settings, and its methods are pure functions of a state."""

    #: The settings that may change after training, since only `act` reads them.
    evaluation_keys: ClassVar[tuple[str, ...]] = ()
    #: Whether `act` is meaningful only with a goal in its carry.
    needs_goal: ClassVar[bool] = False

    def check_spec(self, spec: Spec) -> None:
        """Raises `InputError` if the agent does not support environments with `spec`."""
        if spec.pixels:
            raise InputError("only TLDR and METRA learn from pixels; see the config tldr_pixels")

    @abc.abstractmethod
    def init(self, key: Key, spec: Spec) -> Any:
        """Returns the initial state: parameters, optimizer states and statistics."""

    def extend_buffer(self, buffer: Buffer, state: Any, spec: Spec) -> Buffer:
        """Returns a run's empty `buffer`, with any additional storage that `sample` reads."""
        return buffer

    @abc.abstractmethod
    def sample(self, buffer: Buffer, key: Key) -> Any:
        """Returns the batch for one update."""

    @abc.abstractmethod
    def update(self, state: Any, batch: Any, key: Key) -> tuple[Any, Metrics]:
        """Returns the next state and scalar metrics."""

    @property
    def learns(self) -> bool:
        """Whether the loop should call `update` at all."""
        return True

    def compute_heatmap_values(
        self, state: Any, batch: Any, key: Key
    ) -> dict[str, tuple[Array, Array]]:
        """Returns (observations, one value per observation) for each heat map, by name."""
        return {}


class GoalReacher(Agent):
    """A goal-conditioned agent. A goal is an observation."""

    @abc.abstractmethod
    def reach(self, state: Any, obs: Array, goal: Array, key: Key, explore: bool) -> Array:
        """Returns an action that leads from `obs` towards `goal`."""

    @abc.abstractmethod
    def distance(self, state: Any, obs: Array, goal: Array) -> Array:
        """Returns the estimated steps between `obs` and `goal`. Leading axes broadcast."""

    def get_goal_policy(self) -> GoalConditionedPolicy | None:
        """Returns the policy for episodes to a goal, or None if it is `reach` at every step."""
        return None


class Heir(Agent):
    """An agent that can start from an exploring agent's parameters."""

    #: The settings, or groups of them, that are copied from the pre-trained run's config.
    inherited_keys: ClassVar[tuple[str, ...]]

    @abc.abstractmethod
    def inherit(self, state: Any, pretrained: Any) -> Any:
        """Returns the initial `state` with the parts copied from the `pretrained` state."""


class AnnotatedDataset(struct.PyTreeNode):
    """A dataset, shared by the seeds of a run and excluded from their checkpoints."""

    buffer: Buffer
    annotations: PyTree  # The result of `OfflineAgent.compute_annotations`.
    spec: Spec = struct.field(pytree_node=False)


class OfflineAgent(Agent):
    """An agent that learns from a dataset, with one update per step."""

    steps: Count  # The number of updates in the run, which schedules and stages depend on.

    @property
    def uses_reward(self) -> bool:
        """Whether the agent reads rewards, so that a dataset without them is an error."""
        return True

    def compute_annotations(self, buffer: Buffer, spec: Spec) -> PyTree:
        """Returns the dataset's `annotations`, which are computed once, before training."""
        return None

    def check_data(self, data: AnnotatedDataset) -> None:
        """Raises `InputError` if the agent cannot train on `data`, whose arrays are not traced."""

    @abc.abstractmethod
    def fit_scale(self, state: Any, data: AnnotatedDataset, key: Key) -> Any:
        """Returns the initial `state` with the normalization statistics of `data`."""

    @abc.abstractmethod
    def sample(self, buffer: AnnotatedDataset, key: Key) -> Any:  # type: ignore[override]
        """Returns the batch for one update."""

    def test(self, state: Any, data: AnnotatedDataset, key: Key) -> Metrics:
        """Returns the evaluation metrics that need no environment."""
        return {}


class FixedGoalPolicy(GoalConditionedPolicy):
    """Calls the agent's `reach` at every step. The carry is the goal."""

    agent: GoalReacher  # The agent that acts.

    def init_goal_carry(self, state: Any, goal: Array) -> Array:
        return goal

    def act(
        self, state: Any, carry: Array, obs: Array, key: Key, explore: bool
    ) -> tuple[Array, Array]:
        return self.agent.reach(state, obs, carry, key, explore), carry

    def episode_extras(self, carry: Array) -> dict[str, PyTree]:
        return {"goal": carry}


def get_goal_policy(agent: GoalReacher) -> GoalConditionedPolicy:
    return agent.get_goal_policy() or FixedGoalPolicy(agent=agent)
