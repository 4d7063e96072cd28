"""METRA (Park et al., 2024): each skill maximizes displacement along one direction of φ."""

import functools
from typing import Annotated, Any, Literal

import chex
import jax
import jax.numpy as jnp
from flax import struct

from exjax.agents.base import BatchSize, GoalReacher, Recency
from exjax.agents.pixel_support import check_pixel_support, create_pixel_encoder
from exjax.data.buffer import Buffer
from exjax.errors import InputError
from exjax.learners.base import InitOptions, Learner
from exjax.learners.temporal_distance import ConstrainedEncoder, EncoderState, step_slack
from exjax.networks.cnn import CNNConfig
from exjax.networks.layers import normalize_l2
from exjax.networks.overrides import NO_OVERRIDES, Overrides, apply_overrides
from exjax.preprocessing.observations import ObservationPreprocessor, PreprocessorState
from exjax.rewards.skills import Skills, center_one_hot
from exjax.settings import Discount, RegistryField
from exjax.types import Array, Batch, Key, Metrics, PyTree, Spec
from exjax.utils import registry


def compute_metra_reward(phi: Array, next_phi: Array, direction: Array) -> Array:
    """Returns r = (φ(s') − φ(s))·z, of shape [...].

    Args:
        phi: φ(s), [..., D].
        next_phi: φ(s'), [..., D].
        direction: z, a unit vector or a centered one-hot skill, [..., D].
    """
    chex.assert_equal_shape([phi, next_phi])
    chex.assert_equal_shape_suffix([phi, direction], 1)
    return jnp.sum((next_phi - phi) * direction, -1)


def compute_metra_encoder_loss(
    phi: Array,
    next_phi: Array,
    multiplier: float | Array,
    slack_limit: float | Array,
    direction: Array,
) -> tuple[Array, Array]:
    """Returns the scalars −mean (φ(s') − φ(s))·z − λ·slack, and slack.

    Args:
        phi: φ(s), [batch, D].
        next_phi: φ(s'), [batch, D].
        multiplier: The scalar λ.
        slack_limit: ε in `step_slack`.
        direction: z, as in `compute_metra_reward`, [batch, D].
    """
    chex.assert_rank([phi, multiplier], [2, 0])
    slack = step_slack(phi, next_phi, slack_limit)
    return -compute_metra_reward(phi, next_phi, direction).mean() - multiplier * slack, slack


class METRAState(struct.PyTreeNode):
    inputs: PreprocessorState
    encoder: EncoderState
    learner: Any


class METRA(GoalReacher):
    """A skill has `encoder.size` entries, and is constant within an episode."""

    batch_size: BatchSize = 1024  # Transitions per update.
    n_step: Literal[1] = 1  # Fixed at 1, since the constraint on φ is for single steps.
    discount: Discount = 0.99  # The discount per environment step.
    recency: Recency = 1.0  # Above 1, replay samples mostly recent steps.
    finished_only: bool = True  # Whether replay samples only from finished episodes.
    inputs: ObservationPreprocessor = ObservationPreprocessor()  # Preprocessing of observations.
    learner: Annotated[Learner, RegistryField(registry.LEARNERS, key="agent")]  # The RL algorithm.
    #: The state encoder φ.
    encoder: ConstrainedEncoder = ConstrainedEncoder(
        learning_rate=1e-4, initial_lagrange_multiplier=30.0
    )
    #: The image encoder, for pixel observations.
    cnn: CNNConfig = CNNConfig(
        channels=(48, 96, 192, 384),
        kernels=(4,) * 4,
        strides=(2,) * 4,
        activation="elu",
        centered=False,
    )
    skill_space: Literal["sphere", "one_hot"] = "sphere"  # Skills are unit vectors or one-hot.
    networks: Overrides = NO_OVERRIDES  # Flax modules that replace built-in ones, by path.
    optimizers: Overrides = NO_OVERRIDES  # optax optimizers that replace Adam, by path.

    def check_consistency(self) -> None:
        if self.skill_space == "one_hot" and self.encoder.size < 2:
            raise InputError(f"one-hot skills need encoder.size >= 2, got {self.encoder.size}")

    def check_spec(self, spec: Spec) -> None:
        check_pixel_support(spec, self.inputs, [self.learner], {})

    def init(self, key: Key, spec: Spec) -> METRAState:
        input_key, encoder_key, learner_key = jax.random.split(key, 3)
        inputs = self.inputs.init(input_key, spec)
        size = len(self.inputs.prepared(inputs, spec.make_zero_obs()))
        options = InitOptions(pixel_encoder=create_pixel_encoder(self.cnn, spec))
        learner = self.learner.init(
            learner_key, size + self.encoder.size, spec.action_size, options
        )
        encoder = self.encoder.init(encoder_key, size, options.pixel_encoder)
        state = METRAState(inputs, encoder, learner)
        return apply_overrides(state, key, self.networks, self.optimizers)

    def begin_episode(self, state: METRAState, buffer: Buffer | None, key: Key) -> Array:
        return Skills(self.skill_space, self.encoder.size, period=None).draw(key)

    def act(
        self, state: METRAState, carry: Array, obs: Array, key: Key, explore: bool
    ) -> tuple[Array, Array]:
        policy_input = jnp.concatenate([self.inputs.prepared(state.inputs, obs), carry], -1)
        return self.learner.act(state.learner, policy_input, key, explore), carry

    def reach(self, state: METRAState, obs: Array, goal: Array, key: Key, explore: bool) -> Array:
        """Returns the action of the skill that points from φ(`obs`) to φ(`goal`)."""
        direction = self._encode_observation(state, goal) - self._encode_observation(state, obs)
        one_hot = jax.nn.one_hot(direction.argmax(-1), self.encoder.size)
        skill = normalize_l2(direction) if self.skill_space == "sphere" else one_hot
        return self.act(state, skill, obs, key, explore)[0]

    def distance(self, state: METRAState, obs: Array, goal: Array) -> Array:
        features = (self.inputs.prepared(state.inputs, x) for x in (obs, goal))
        return self.encoder.distance(state.encoder, *features)

    def episode_extras(self, carry: Array) -> dict[str, PyTree]:
        return {"skill": carry}

    def get_direction(self, skill: Array) -> Array:
        """Returns the direction in φ that `skill` is rewarded for."""
        return skill if self.skill_space == "sphere" else center_one_hot(skill)

    def sample(self, buffer: Buffer, key: Key) -> Batch:
        index = buffer.draw(key, self.batch_size, self.finished_only, self.recency)
        return buffer.get_n_step_batch(index, self.n_step, self.discount)

    def update(self, state: METRAState, batch: Batch, key: Key) -> tuple[METRAState, Metrics]:
        inputs, skill = self.inputs.update(state.inputs, batch), batch.extras["skill"]
        features, next_features = (
            self.inputs.prepared(inputs, obs) for obs in (batch.obs, batch.next_obs)
        )
        direction = self.get_direction(skill)
        loss = functools.partial(compute_metra_encoder_loss, direction=direction)
        encoder, metrics = self.encoder.minimize_loss(state.encoder, features, next_features, loss)
        phi, next_phi = (self.encoder.encode_states(encoder, x) for x in (features, next_features))
        reward = compute_metra_reward(phi, next_phi, direction)
        obs, next_obs = (jnp.concatenate([x, skill], -1) for x in (features, next_features))
        batch = batch.replace(obs=obs, next_obs=next_obs, reward=reward)
        learner, learner_metrics = self.learner.update(state.learner, batch, key)
        metrics |= learner_metrics | {"intrinsic_reward": reward.mean()}
        return METRAState(inputs, encoder, learner), metrics

    def _encode_observation(self, state: METRAState, obs: Array) -> Array:
        return self.encoder.encode_states(state.encoder, self.inputs.prepared(state.inputs, obs))
