"""Diffusion Veteran (Lu et al., 2025) with SAGE's gate: sample plans, choose one, and follow it."""

import dataclasses
import functools
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from exjax.agents.base import AnnotatedDataset, OfflineAgent, Policy
from exjax.agents.planner.inverse_dynamics import InverseDynamics, InverseDynamicsState
from exjax.agents.planner.scorers import PlanScorer, ScorerBatch
from exjax.agents.planner.trajectory_diffusion import TrajectoryDiffusion, TrajectoryDiffusionState
from exjax.agents.planner.value_targets import ReturnAnnotations, ValueTargetConfig
from exjax.data import trajectory_sampling
from exjax.data.buffer import Buffer
from exjax.errors import InputError
from exjax.networks.overrides import NO_OVERRIDES, Overrides, apply_overrides
from exjax.preprocessing.observations import DatasetPreprocessor, PreprocessorState
from exjax.sage import gate
from exjax.sage.energy import Energy, EnergyState, WindowSplits
from exjax.sage.feasibility import Windows
from exjax.settings import Count, NonNegative, Rate, RegistryField, Settings
from exjax.types import Array, Batch, Features, Key, Metrics, PyTree, Spec
from exjax.utils import registry
from exjax.utils.backend import serialize_vmap_on_cpu
from exjax.utils.tree_utils import reduce_any_across_vmap, select_tree

SCALE_SAMPLES = 4096


class GateConfig(Settings):
    """SAGE's filter on the energy of candidate plans."""

    on: bool = True  # Whether energies affect the selection of a plan.
    #: K: the number of initial steps of a plan that its energy averages over, at most.
    prefix: Count = 10
    keep: Rate = 0.8  # The fraction of plans, lowest energy first, that pass the filter.
    #: λ: the weight of the energy that is subtracted from a plan's score.
    penalty: NonNegative = 0.1


class DatasetAnnotations(NamedTuple):
    returns: ReturnAnnotations
    splits: WindowSplits


class PlannerBatch(NamedTuple):
    plans: Array
    returns: Array
    strides: Batch
    energy: tuple[Array, Windows]


class PlanCandidates(NamedTuple):
    plans: Array  # [plan, horizon, obs], in the observation's own units
    scores: Array
    energies: Array
    chosen: Array


class PlannerCarry(NamedTuple):
    """The planner's state within an episode."""

    plan: Array  # [horizon, obs]: the current plan.
    episode_step: Array  # Steps since the episode began.
    goal: Array
    #: [history_length, obs], newest first. The first `episode_step` rows are valid.
    observation_history: Array

    @classmethod
    def from_goal(cls, goal: Array, horizon: int, history_length: int) -> PlannerCarry:
        """Returns the initial carry for `goal`, with `history_length` rows of history."""
        plan, history = (jnp.zeros((rows, len(goal))) for rows in (horizon, history_length))
        return cls(plan, jnp.int32(0), goal, history)

    def append_observation(self, obs: Array) -> PlannerCarry:
        """Returns the carry one step later, with `obs` added to the history."""
        return self._replace(
            episode_step=self.episode_step + 1,
            observation_history=jnp.vstack([obs, self.observation_history])[:-1],
        )

    def interpolate_plan(self, index: Array) -> Array:
        """Returns the plan's state at a fractional `index`, by linear interpolation."""
        return jax.vmap(jnp.interp, (None, None, 1))(index, jnp.arange(len(self.plan)), self.plan)


class PlannerState(struct.PyTreeNode):
    inputs: PreprocessorState
    plans: TrajectoryDiffusionState
    inverse: InverseDynamicsState
    scorer: Any
    energy: EnergyState
    spec: Spec = struct.field(pytree_node=False)


class Planner(OfflineAgent):
    #: The estimate of a plan's value.
    scorer: Annotated[PlanScorer, RegistryField(registry.SCORERS)]
    plans: TrajectoryDiffusion = TrajectoryDiffusion()  # The diffusion model of plans.
    inverse: InverseDynamics = InverseDynamics()  # The inverse dynamics model.
    objective: ValueTargetConfig = ValueTargetConfig()  # The value targets of the scorer.
    energy: Energy = Energy()  # SAGE's energy model.
    gate: GateConfig = GateConfig()  # The filter on energies.
    inputs: DatasetPreprocessor = DatasetPreprocessor()  # Preprocessing of observations.
    batch_size: Count = 128  # Plans per update.
    stride: Count | None = None  # Steps between a plan's states. None: the environment's default.
    replan_every: Count | None = 1  # Steps between planning decisions. None: the stride.
    candidates: Count = 50  # Plans sampled per decision.
    #: Whether the energy gets Fourier features, which resolve walls but make latents harder to
    #: predict.
    energy_fourier_features: bool = True
    networks: Overrides = NO_OVERRIDES  # Flax modules that replace built-in ones, by path.
    optimizers: Overrides = NO_OVERRIDES  # optax optimizers that replace Adam, by path.

    evaluation_keys: ClassVar[tuple[str, ...]] = (
        *("candidates", "replan_every", "gate.on", "gate.prefix", "gate.keep", "gate.penalty"),
        *("plans.sampler_steps", "plans.sampler_order", "plans.temperature"),
        *("inverse.sampler_steps", "inverse.temperature"),
        *("scorer.latched", "scorer.patience", "scorer.use_euclidean_distance"),
        *("scorer.trail_weight", "scorer.jump_weight"),
    )

    def check_consistency(self) -> None:
        if self.scorer.needs_goal and not self.needs_goal:
            raise InputError(
                f"scorer {type(self.scorer).__name__} needs goals; use the config goal_planner"
            )
        if self.inputs.wrap_angles:
            raise InputError("inputs.wrap_angles=True would make plans discontinuous; unset it")

    def get_stride(self, spec: Spec) -> int:
        return self.stride or spec.stride

    def init(self, key: Key, spec: Spec) -> PlannerState:
        if self._get_replan_period(spec) > (
            limit := (self.plans.horizon - 1) * self.get_stride(spec)
        ):
            raise InputError(f"replan_every={self.replan_every} exceeds a plan's {limit} steps")
        keys, sizes = jax.random.split(key, 5), (spec.obs_size, spec.action_size)
        inputs = self.inputs.init(keys[0], spec)
        features = self._make_feature_fn(inputs)
        state = PlannerState(
            inputs=inputs,
            plans=self.plans.init(keys[1], spec.obs_size, features),
            inverse=self.inverse.init(keys[2], *sizes, features),
            scorer=self.scorer.init(keys[3], features(jnp.zeros((self.plans.horizon, sizes[0])))),
            energy=self.energy.init(keys[4], *sizes, self._make_energy_feature_fn(inputs)),
            spec=spec,
        )
        return apply_overrides(state, key, self.networks, self.optimizers)

    def compute_annotations(self, buffer: Buffer, spec: Spec) -> DatasetAnnotations:
        splits = self.energy.split(buffer, self.get_stride(spec))
        return DatasetAnnotations(self.objective.compute_return_annotations(buffer, spec), splits)

    def check_data(self, data: AnnotatedDataset) -> None:
        if not data.annotations.returns.starts.count:
            raise InputError(
                "no usable window: no row is within objective.max_steps_to_goal="
                f"{self.objective.max_steps_to_goal} steps of a positive reward; set it to None"
            )
        if not all(rows.count for rows in data.annotations.splits):
            buffer = data.buffer
            span = max(self.energy.get_window_lengths(self.get_stride(data.spec)))
            raise InputError(
                f"no usable window: the energy needs {span} steps in a row, to train on and to "
                f"hold out; it has {buffer.rows:,} steps, and its longest episode "
                f"{int(buffer.episodes.length.max()):,}"
            )

    def fit_scale(self, state: PlannerState, data: AnnotatedDataset, key: Key) -> PlannerState:
        state = state.replace(inputs=self.inputs.fitted(state.inputs, data.buffer))
        plans = self._scale_observations(
            state, self._sample_training_plans(data, key, SCALE_SAMPLES)[0]
        )
        return state.replace(
            plans=self.plans.fit_scale(state.plans, plans),
            inverse=self.inverse.fit_scale(state.inverse, plans[:, 0], plans[:, 1]),
        )

    def sample(self, buffer: AnnotatedDataset, key: Key) -> PlannerBatch:  # type: ignore[override]
        plan_key, stride_key, energy_key = jax.random.split(key, 3)
        data, stride = buffer, self.get_stride(buffer.spec)
        index = data.buffer.draw(stride_key, self.inverse.batch_size)
        strides = self.objective.gather_strides(
            data.buffer, data.annotations.returns, index, data.spec, stride
        )
        return PlannerBatch(
            *self._sample_training_plans(data, plan_key, self.batch_size),
            strides,
            self.energy.sample(data.buffer, data.annotations.splits, stride, energy_key),
        )

    def update(
        self, state: PlannerState, batch: PlannerBatch, key: Key
    ) -> tuple[PlannerState, Metrics]:
        keys, steps = jax.random.split(key, 3), self.steps
        scale = functools.partial(self._scale_observations, state)
        features = self._make_feature_fn(state.inputs)
        plans, strides = scale(batch.plans), batch.strides.map_observations(scale)
        states, windows = batch.energy

        model, plan_loss = self.plans.update(
            state.plans, features, plans, batch.returns, keys[0], steps
        )
        inverse, inverse_loss = self.inverse.update(
            state.inverse, features, strides, keys[1], steps
        )
        scorer_batch = ScorerBatch(
            features(plans), batch.returns, strides.map_observations(features)
        )
        scorer, metrics = self.scorer.update(state.scorer, scorer_batch, steps)
        scaled = scale(states), windows._replace(states=scale(windows.states))
        features = self._make_energy_feature_fn(state.inputs)
        energy, energy_metrics = self.energy.update(state.energy, features, scaled, keys[2], steps)
        state = state.replace(plans=model, inverse=inverse, scorer=scorer, energy=energy)
        return state, metrics | energy_metrics | {
            "plan_loss": plan_loss,
            "inverse_loss": inverse_loss,
        }

    def energies(self, state: PlannerState, plans: Array, key: Key) -> Array:
        """Returns the energies, [plan], of `plans` [plan, states, obs], sampled at the stride."""
        length = min(self.gate.prefix, self.energy.predictor.window)
        states = self._scale_observations(state, plans[:, : length + 1])
        features = self._make_feature_fn(state.inputs)
        actions = self.inverse.act(state.inverse, features, states[:, :-1], states[:, 1:], key)
        windows = Windows(states, actions)
        return self.energy.errors(
            state.energy, self._make_energy_feature_fn(state.inputs), windows
        ).mean(-1)

    def select_plan(
        self, state: PlannerState, obs: Array, key: Key, carry: PlannerCarry | None = None
    ) -> PlanCandidates:
        """Returns the candidate plans from `obs`, their scores and energies, and the best index."""
        plan_key, energy_key = jax.random.split(key)
        first_state = self._scale_observations(state, obs)
        features = self._make_feature_fn(state.inputs)
        scaled = self.plans.sample_plans(
            state.plans, features, first_state, plan_key, self.candidates
        )
        plans = self.inputs.denormalize_observations(state.inputs, scaled)
        feature_fn = functools.partial(self.inputs.prepared, state.inputs)
        scores = self.scorer.score_plans(state.scorer, feature_fn, plans, carry)
        energies = self.energies(state, plans, energy_key)
        gated = gate.choose(scores, energies, self.gate.keep, self.gate.penalty)
        return PlanCandidates(plans, scores, energies, gated if self.gate.on else scores.argmax())

    def begin_episode(self, state: PlannerState, buffer: Buffer | None, key: Key) -> PlannerCarry:
        return PlannerCarry.from_goal(
            jnp.zeros(state.spec.obs_size), self.plans.horizon, history_length=0
        )

    def act(
        self, state: PlannerState, carry: PlannerCarry, obs: Array, key: Key, explore: bool
    ) -> tuple[Array, PlannerCarry]:
        """Returns an action towards the plan's state one stride ahead, regardless of `explore`."""
        plan_key, action_key = jax.random.split(key)
        plan_age = carry.episode_step % self._get_replan_period(state.spec)
        plan = jax.lax.cond(
            reduce_any_across_vmap(plan_age == 0),
            lambda: select_tree(
                plan_age == 0, _select_best_plan(self, state, obs, plan_key, carry), carry.plan
            ),
            lambda: carry.plan,
        )
        carry = carry._replace(plan=plan)
        target = carry.interpolate_plan(1 + plan_age / self.get_stride(state.spec))
        endpoints = self._scale_observations(state, obs), self._scale_observations(state, target)
        action = self.inverse.act(
            state.inverse, self._make_feature_fn(state.inputs), *endpoints, action_key
        )
        return action, carry.append_observation(obs)

    def step_extras(self, carry: PlannerCarry) -> dict[str, PyTree]:
        """Returns the plan's positions, for videos and the metric `plans_through_walls`."""
        return {"plan": carry.plan[:, :2]}

    def test(self, state: PlannerState, data: AnnotatedDataset, key: Key) -> Metrics:
        """Returns the AUROCs of the feasibility test on held-out windows."""
        draw_key, test_key = jax.random.split(key)
        stride, splits = self.get_stride(data.spec), data.annotations.splits
        (states, actions), donor_actions = self.energy.sample_held_out(
            data.buffer, splits, stride, draw_key
        )
        clean = Windows(self._scale_observations(state, states), actions)
        features = self._make_energy_feature_fn(state.inputs)
        return self.energy.test(state.energy, features, clean, donor_actions, test_key)

    def get_ablations(self) -> dict[str, Policy]:
        ungated = dataclasses.replace(self, gate=dataclasses.replace(self.gate, on=False))
        return {"gate": ungated} if self.gate.on else {}

    def _sample_training_plans(
        self, data: AnnotatedDataset, key: Key, count: int
    ) -> tuple[Array, Array]:
        annotations = data.annotations.returns
        index = annotations.starts.draw(key, count)
        offsets = self.get_stride(data.spec) * jnp.arange(self.plans.horizon)
        plans = trajectory_sampling.gather_states(
            data.buffer, index, self.objective.clip_offsets(annotations, index, offsets)
        )
        return plans, annotations.returns[index.step]

    def _get_replan_period(self, spec: Spec) -> int:
        return self.replan_every or self.get_stride(spec)

    def _scale_observations(self, state: PlannerState, obs: Array) -> Array:
        return self.inputs.scale(state.inputs, obs)

    def _make_feature_fn(self, inputs: PreprocessorState) -> Features:
        return functools.partial(self.inputs.compute_features, inputs)

    def _make_energy_feature_fn(self, inputs: PreprocessorState) -> Features:
        return (
            self._make_feature_fn(inputs) if self.energy_fourier_features else lambda scaled: scaled
        )


@serialize_vmap_on_cpu
def _select_best_plan(planner: Planner, *arguments: Any) -> Array:
    candidates = planner.select_plan(*arguments)
    return candidates.plans[candidates.chosen]
