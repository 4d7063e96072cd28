"""The goal-conditioned planner: it ranks plans by temporal distance and gates them by energy."""

import dataclasses
import functools
from typing import Annotated, ClassVar

from exjax.agents.base import GoalConditionedPolicy, GoalReacher, Policy
from exjax.agents.planner.agent import Planner, PlannerCarry, PlannerState
from exjax.agents.planner.distance_scorer import TemporalDistanceScorer
from exjax.networks.layers import compute_safe_norm
from exjax.settings import RegistryField
from exjax.types import Array, Key, PyTree
from exjax.utils import registry


class GoalPlanner(Planner, GoalReacher):
    #: Scores a plan by its distance to the goal.
    scorer: Annotated[TemporalDistanceScorer, RegistryField(registry.SCORERS)]

    needs_goal: ClassVar[bool] = True

    @property
    def uses_reward(self) -> bool:
        return False

    def get_goal_policy(self) -> PlannerGoalPolicy:
        return PlannerGoalPolicy(planner=self)

    def reach(self, state: PlannerState, obs: Array, goal: Array, key: Key, explore: bool) -> Array:
        return self.act(
            state, self.get_goal_policy().init_goal_carry(state, goal), obs, key, explore
        )[0]

    def distance(self, state: PlannerState, obs: Array, goal: Array) -> Array:
        feature_fn = functools.partial(self.inputs.prepared, state.inputs)
        start, end = (
            self.scorer.embed_observations(state.scorer, feature_fn, x) for x in (obs, goal)
        )
        return self.get_stride(state.spec) * compute_safe_norm(end - start)

    def episode_extras(self, carry: PlannerCarry) -> dict[str, PyTree]:
        return {"goal": carry.goal}

    def get_ablations(self) -> dict[str, Policy]:
        euclidean_planner = dataclasses.replace(
            self, scorer=dataclasses.replace(self.scorer, use_euclidean_distance=True)
        )
        return super().get_ablations() | (
            {} if self.scorer.use_euclidean_distance else {"distance": euclidean_planner}
        )


class PlannerGoalPolicy(GoalConditionedPolicy):
    """Acts as the planner does, with the goal in its carry."""

    planner: GoalPlanner  # The agent that acts.

    def init_goal_carry(self, state: PlannerState, goal: Array) -> PlannerCarry:
        return PlannerCarry.from_goal(
            goal, self.planner.plans.horizon, self.planner.scorer.history_length
        )

    def act(
        self, state: PlannerState, carry: PlannerCarry, obs: Array, key: Key, explore: bool
    ) -> tuple[Array, PlannerCarry]:
        return self.planner.act(state, carry, obs, key, explore)

    def step_extras(self, carry: PlannerCarry) -> dict[str, PyTree]:
        return self.planner.step_extras(carry)

    def episode_extras(self, carry: PlannerCarry) -> dict[str, PyTree]:
        return self.planner.episode_extras(carry)
