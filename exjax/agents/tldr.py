"""TLDR (Bae et al., 2024): reach a temporally distant goal, then explore from it."""

import functools
from typing import Annotated, Any, Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
from annotated_types import Ge
from flax import struct

from exjax.agents.base import BatchSize, GoalConditionedPolicy, GoalReacher, Recency
from exjax.agents.hindsight_relabeling import HindsightRelabeler
from exjax.agents.pixel_support import check_pixel_support, create_pixel_encoder
from exjax.agents.waypoints import Route, TransitionMemory, WaypointPlanner
from exjax.data.buffer import Buffer
from exjax.errors import InputError
from exjax.learners.base import InitOptions, Learner
from exjax.learners.temporal_distance import EncoderState, TemporalDistanceEncoder
from exjax.networks.cnn import CNNConfig
from exjax.networks.layers import compute_safe_norm, normalize_l2
from exjax.networks.overrides import NO_OVERRIDES, Overrides, apply_overrides
from exjax.preprocessing.observations import ObservationPreprocessor, PreprocessorState
from exjax.preprocessing.running_statistics import RunningStatistics
from exjax.rewards.base import Reward
from exjax.settings import STATIC, Count, Discount, NonNegative, RegistryField, UnitInterval
from exjax.types import Array, Batch, Key, Metrics, PyTree, Spec
from exjax.utils import registry


def progress(phi: Array, next_phi: Array, goal_phi: Array) -> Array:
    """Returns the goal reward r = ‖φ(s) − φ(g)‖ − ‖φ(s') − φ(g)‖, of shape [...].

    Args:
        phi: φ(s), [..., D].
        next_phi: φ(s'), [..., D].
        goal_phi: φ(g), [..., D]. Its leading axes broadcast.
    """
    chex.assert_equal_shape([phi, next_phi])
    chex.assert_equal_shape_suffix([phi, goal_phi], 1)
    return compute_safe_norm(phi - goal_phi) - compute_safe_norm(next_phi - goal_phi)


class TLDRCarry(NamedTuple):
    """An episode's goal, and the time at which exploration starts."""

    goal: Array
    steps_to_switch: Array  # The goal policy acts until this is negative.

    @property
    def is_exploring(self) -> Array:
        """Whether the exploration policy chose the last action."""
        return self.steps_to_switch < 0


class EncodedObservation(NamedTuple):
    """The representations of an observation that the networks take as input."""

    scaled: Array
    features: Array  # The input of the policies.
    goal_features: Array  # The input of φ, which also represents a goal.
    phi: Array
    #: φ and `straight_weight` times the scaled observation. The goal reward is the decrease of
    #: Euclidean distance in this space.
    embedding: Array


class TLDRState(struct.PyTreeNode):
    inputs: PreprocessorState
    encoder: EncoderState
    explorer: Any
    goal_learner: Any
    reward: Any
    reward_moments: RunningStatistics
    spec: Spec = struct.field(pytree_node=False)
    memory: TransitionMemory | None = None  # Only with waypoints.


class TLDR(GoalReacher):
    """Trains a goal policy, an exploration policy and the temporal distance encoder φ."""

    batch_size: BatchSize = 1024  # Transitions per update.
    #: Fixed at 1, since longer windows would credit a goal with actions aimed at another.
    n_step: Literal[1] = 1
    discount: Discount = 0.99  # The exploration policy's discount.
    recency: Recency = 1.0  # Above 1, replay samples mostly recent steps.
    finished_only: bool = True  # Whether replay samples only from finished episodes.
    inputs: ObservationPreprocessor = ObservationPreprocessor()  # Preprocessing of observations.
    cnn: CNNConfig = CNNConfig()  # The image encoder, for pixel observations.
    #: The exploration policy's learner.
    explorer: Annotated[Learner, RegistryField(registry.LEARNERS, key="agent")]
    #: The goal policy's learner.
    goal_learner: Annotated[Learner, RegistryField(registry.GOAL_LEARNERS, key="goal_agent")]
    #: The exploration reward, which also ranks candidate goals.
    reward: Annotated[Reward, RegistryField(registry.NOVELTIES)]
    encoder: TemporalDistanceEncoder = TemporalDistanceEncoder()  # The temporal distance encoder φ.
    hindsight: HindsightRelabeler = HindsightRelabeler()  # Relabeling of replayed goals.
    #: Waypoints for episodes to a given goal. Training does not use them.
    waypoints: WaypointPlanner = WaypointPlanner()
    goal_discount: Discount = 0.97  # The goal policy's discount.
    #: The goal policy's reward: the decrease of the distance, or −1 until the goal.
    goal_reward: Literal["distance", "sparse"] = "distance"
    #: Weight of g − s in the goal distance, which gives a gradient across a corridor, where φ is
    #: constant.
    straight_weight: NonNegative = 0.0
    #: Norm of an extra input of the goal policy: the direction in s of steepest descent of the goal
    #: distance. 0 omits it.
    heading: Annotated[float, Ge(0), STATIC] = 0.0
    policy_fourier_features: bool = True  # Whether the policies get Fourier features, as φ does.
    #: Probability that an episode switches to the exploration policy, at a uniform time.
    exploration_switch_probability: UnitInterval = 0.5
    #: Stored states sampled as candidates for a goal.
    goal_candidate_count: Annotated[Count, Ge(2)] = 1024
    goal_top_k: Count = 8  # The goal is uniform among this many of the most novel candidates.
    #: The number of candidates that novelty is measured against.
    novelty_reference_count: Count = 1024
    networks: Overrides = NO_OVERRIDES  # Flax modules that replace built-in ones, by path.
    optimizers: Overrides = NO_OVERRIDES  # optax optimizers that replace Adam, by path.

    def check_consistency(self) -> None:
        if self.reward.skills or self.reward.acts_uniformly:
            raise InputError(
                f"reward.name selects {type(self.reward).__name__}, but TLDR needs a reward "
                "that scores states, without skills"
            )
        if self.goal_reward == "sparse" and not self.goal_learner.uses_reward:
            raise InputError(
                f"goal_reward='sparse' would have no effect, since "
                f"{type(self.goal_learner).__name__} has no reward"
            )
        if self.goal_top_k > self.goal_candidate_count:
            raise InputError(
                f"goal_top_k={self.goal_top_k} exceeds "
                f"goal_candidate_count={self.goal_candidate_count}"
            )
        self.reward.check_batch(
            min(self.batch_size, self.goal_candidate_count, self.novelty_reference_count)
        )

    def check_spec(self, spec: Spec) -> None:
        settings = {
            "heading": self.heading,
            "straight_weight": self.straight_weight,
            "waypoints.landmark_count": self.waypoints.landmark_count,
            "a reward other than tldr": not self.reward.uses_temporal_embedding,
        }
        check_pixel_support(spec, self.inputs, [self.explorer, self.goal_learner], settings)

    def init(self, key: Key, spec: Spec) -> TLDRState:
        keys = jax.random.split(key, 5)
        inputs = self.inputs.init(keys[0], spec)
        obs, pixel_encoder = spec.make_zero_obs(), create_pixel_encoder(self.cnn, spec)
        encoder = self.encoder.init(keys[1], len(self.inputs.prepared(inputs, obs)), pixel_encoder)
        state = TLDRState(inputs, encoder, None, None, None, RunningStatistics.create(), spec)
        encoded = self._encode_observation(state, obs)
        size = len(encoded.features)
        goal_input_size = len(self._build_goal_input(state, encoded, encoded))
        options = InitOptions(pixel_encoder=pixel_encoder)
        goal_options = InitOptions(
            pixel_encoder=create_pixel_encoder(self.cnn, spec, 2), state_size=size
        )
        state = state.replace(
            explorer=self.explorer.init(keys[2], size, spec.action_size, options),
            goal_learner=self.goal_learner.init(
                keys[3], goal_input_size, spec.action_size, goal_options
            ),
            reward=self.reward.init(keys[4], spec),
            memory=self.waypoints.init(self.batch_size, spec.obs_size),
        )
        return apply_overrides(state, key, self.networks, self.optimizers)

    def begin_episode(self, state: TLDRState, buffer: Buffer | None, key: Key) -> TLDRCarry:
        """Returns a novel goal and a switch time. With no `buffer`, it explores from step 0."""
        if buffer is None:
            return TLDRCarry(state.spec.make_zero_obs(), jnp.int32(0))
        keys, length = jax.random.split(key, 4), state.spec.episode_length
        index = buffer.draw(keys[0], self.goal_candidate_count, self.finished_only)
        batch = buffer.get_n_step_batch(index, self.n_step, self.discount)
        reward_batch = self._make_reward_batch(state, batch)
        reference = jax.tree.map(lambda x: x[: self.novelty_reference_count], reward_batch)
        novelty = self.reward.novelty(
            state.reward, reward_batch.with_extras(reference=reference), keys[1]
        )
        _, top_indices = jax.lax.top_k(novelty, self.goal_top_k)
        goal = self.reward.get_states(batch)[jax.random.choice(keys[2], top_indices)]
        u_switch, u_time = jax.random.uniform(keys[3], (2,))
        switch = jnp.where(u_switch < self.exploration_switch_probability, u_time * length, length)
        return TLDRCarry(goal, switch.astype(jnp.int32))

    def act(
        self, state: TLDRState, carry: TLDRCarry, obs: Array, key: Key, explore: bool
    ) -> tuple[Array, TLDRCarry]:
        carry = carry._replace(steps_to_switch=carry.steps_to_switch - 1)
        explore_action = self.explorer.act(
            state.explorer, self._encode_observation(state, obs).features, key, explore
        )
        goal_action = self.reach(state, obs, carry.goal, key, explore)
        return jnp.where(carry.is_exploring, explore_action, goal_action), carry

    def reach(self, state: TLDRState, obs: Array, goal: Array, key: Key, explore: bool) -> Array:
        goal_input = self._build_goal_input(
            state, self._encode_observation(state, obs), self._encode_observation(state, goal)
        )
        return self.goal_learner.act(state.goal_learner, goal_input, key, explore)

    def distance(self, state: TLDRState, obs: Array, goal: Array) -> Array:
        encoder_inputs = (self._encode_observation(state, x).goal_features for x in (obs, goal))
        return self.encoder.distance(state.encoder, *encoder_inputs)

    def embed_observations(self, state: TLDRState, obs: Array) -> Array:
        """Returns the coordinates in which the goal reward measures distance."""
        return self._encode_observation(state, obs).embedding

    def get_goal_policy(self) -> WaypointPolicy | None:
        return WaypointPolicy(agent=self) if self.waypoints.landmark_count else None

    def step_extras(self, carry: TLDRCarry) -> dict[str, PyTree]:
        return {"exploring": carry.is_exploring}

    def episode_extras(self, carry: TLDRCarry) -> dict[str, PyTree]:
        return {"goal": carry.goal}

    def sample(self, buffer: Buffer, key: Key) -> Batch:
        draw_key, goal_key = jax.random.split(key)
        index = buffer.draw(draw_key, self.batch_size, self.finished_only, self.recency)
        terminated = buffer.get_n_step_batch(index, 1, 1.0).discount == 0
        batch = buffer.get_n_step_batch(index, self.n_step, self.discount).with_extras(
            terminated=terminated
        )
        return self.hindsight.relabel_goals(buffer, index, batch, goal_key)

    def update(self, state: TLDRState, batch: Batch, key: Key) -> tuple[TLDRState, Metrics]:
        """Updates φ and λ, and then both policies on rewards from the updated φ."""
        explore_key, reach_key = jax.random.split(key)
        state = state.replace(
            inputs=self.inputs.update(state.inputs, batch),
            memory=state.memory and state.memory.add_batch(batch),
        )
        encoder_inputs = (
            self._encode_observation(state, obs).goal_features
            for obs in (batch.obs, batch.next_obs)
        )
        encoder, metrics = self.encoder.update(state.encoder, *encoder_inputs)
        state = state.replace(encoder=encoder)
        state, explore_metrics = self._update_explorer(state, batch, explore_key)
        state, reach_metrics = self._update_goal_learner(state, batch, reach_key)
        return state, metrics | explore_metrics | {f"goal_{k}": v for k, v in reach_metrics.items()}

    def _update_explorer(
        self, state: TLDRState, batch: Batch, key: Key
    ) -> tuple[TLDRState, Metrics]:
        fit_key, reward_key, learner_key = jax.random.split(key, 3)
        reward, moments, relabeled, metrics = self.reward.update_and_relabel_batch(
            state.reward,
            state.reward_moments,
            self._make_reward_batch(state, batch),
            fit_key,
            reward_key,
        )
        feature_batch = batch.map_observations(
            lambda obs: self._encode_observation(state, obs).features
        )
        explorer, learner_metrics = self.explorer.update(
            state.explorer, feature_batch.replace(reward=relabeled.reward), learner_key
        )
        state = state.replace(explorer=explorer, reward=reward, reward_moments=moments)
        return state, metrics | learner_metrics

    def _update_goal_learner(
        self, state: TLDRState, batch: Batch, key: Key
    ) -> tuple[TLDRState, Metrics]:
        observations = batch.obs, batch.next_obs, batch.extras["goal"]
        encoded, next_encoded, goal = (self._encode_observation(state, obs) for obs in observations)
        reward = progress(encoded.embedding, next_encoded.embedding, goal.embedding)
        discount = jnp.where(batch.extras["terminated"], 0.0, self.goal_discount)
        if self.goal_reward == "sparse":
            arrived = batch.extras["arrived"]
            # Termination costs −1 forever, or the policy would terminate to avoid the cost.
            cost = jnp.where(batch.extras["terminated"], 1 / (1 - self.goal_discount), 1.0)
            reward, discount = -cost * ~arrived, discount * ~arrived
        goal_inputs = (
            self._build_goal_input(state, encoded, goal),
            self._build_goal_input(state, next_encoded, goal),
        )
        batch = Batch(
            goal_inputs[0], batch.action, reward, discount, goal_inputs[1], {"goal": goal.features}
        )
        goal_learner, metrics = self.goal_learner.update(state.goal_learner, batch, key)
        return state.replace(goal_learner=goal_learner), metrics | {"reward": reward.mean()}

    def _encode_observation(self, state: TLDRState, obs: Array) -> EncodedObservation:
        """Returns all representations of `obs`. XLA removes the unused and the duplicate ones."""
        return self._encode_scaled(state, self.inputs.scale(state.inputs, obs))

    def _encode_scaled(self, state: TLDRState, scaled: Array) -> EncodedObservation:
        features = (
            self.inputs.compute_features(state.inputs, scaled)
            if self.policy_fourier_features
            else scaled
        )
        goal_features = self.inputs.compute_goal_features(state.inputs, scaled)
        phi = self.encoder.encode_states(state.encoder, goal_features)
        weighted_obs = (
            self.straight_weight
            * goal_features[..., : 0 if state.spec.pixels else state.spec.obs_size]
        )
        return EncodedObservation(
            scaled, features, goal_features, phi, jnp.concatenate([phi, weighted_obs], -1)
        )

    def _build_goal_input(
        self, state: TLDRState, encoded: EncodedObservation, goal: EncodedObservation
    ) -> Array:
        def compute_goal_distance(scaled: Array) -> Array:
            return compute_safe_norm(
                self._encode_scaled(state, scaled).embedding - goal.embedding
            ).sum()

        parts = [encoded.features, goal.goal_features[..., : encoded.features.shape[-1]]]
        if self.heading:
            parts.append(
                self.heading * normalize_l2(-jax.grad(compute_goal_distance)(encoded.scaled))
            )
        return jnp.concatenate(parts, -1)

    def _make_reward_batch(self, state: TLDRState, batch: Batch) -> Batch:
        if self.reward.uses_temporal_embedding:
            return batch.map_observations(lambda obs: self._encode_observation(state, obs).phi)
        return self.inputs.scale_batch(state.inputs, batch)


class WaypointCarry(NamedTuple):
    goal: Array
    route: Route
    min_distance: Array  # The lowest goal distance of the episode so far.
    stalled_steps: Array  # Steps since `min_distance` decreased. It stops at `stall_timeout`.


class WaypointPolicy(GoalConditionedPolicy):
    """Pursues the goal directly until progress stalls, and then through waypoints."""

    agent: TLDR  # The agent that acts.

    def init_goal_carry(self, state: TLDRState, goal: Array) -> WaypointCarry:
        assert state.memory is not None
        embed = functools.partial(self.agent.embed_observations, state)
        route = self.agent.waypoints.plan_route(state.memory, embed, goal)
        return WaypointCarry(goal, route, jnp.float32(jnp.inf), jnp.int32(0))

    def act(
        self, state: TLDRState, carry: WaypointCarry, obs: Array, key: Key, explore: bool
    ) -> tuple[Array, WaypointCarry]:
        embedding = self.agent.embed_observations(state, obs)
        distance = compute_safe_norm(embedding - self.agent.embed_observations(state, carry.goal))
        timeout = self.agent.waypoints.stall_timeout
        stalled_steps = jnp.where(
            (distance < carry.min_distance) & (carry.stalled_steps < timeout),
            0,
            jnp.minimum(carry.stalled_steps + 1, timeout),
        )
        target = jnp.where(
            stalled_steps == timeout, carry.route.get_waypoint(embedding), carry.goal
        )
        return self.agent.reach(state, obs, target, key, explore), carry._replace(
            min_distance=jnp.minimum(distance, carry.min_distance), stalled_steps=stalled_steps
        )

    def episode_extras(self, carry: WaypointCarry) -> dict[str, PyTree]:
        return {"goal": carry.goal}
