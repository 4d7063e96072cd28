"""Skills: vectors that condition the policy, resampled at each reset and periodically."""

import dataclasses
from typing import Annotated, Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
from annotated_types import Ge

from exjax.networks.layers import normalize_l2
from exjax.settings import Count
from exjax.types import Array, Key

SkillCount = Annotated[Count, Ge(2)]


class SkillCarry(NamedTuple):
    skill: Array
    age: Array  # The number of actions taken with this skill.


@dataclasses.dataclass(frozen=True)
class Skills:
    """A distribution over skills, and when to resample from it."""

    space: Literal["one_hot", "sphere", "cube"]
    size: int
    period: int | None  # In steps. None holds a skill for the whole episode.
    #: In fine-tuning: resampled, sampled once, the cube's center, or regressed on task rewards.
    on_task: Literal["redrawn", "drawn_once", "middle", "fitted"] = "redrawn"

    def draw(self, key: Key) -> Array:
        if self.space == "one_hot":
            return jax.nn.one_hot(jax.random.randint(key, (), 0, self.size), self.size)
        if self.space == "sphere":
            return normalize_l2(jax.random.normal(key, (self.size,)))
        return jax.random.uniform(key, (self.size,))

    def init_carry(self, key: Key) -> SkillCarry:
        return SkillCarry(self.draw(key), jnp.int32(0))

    def update_carry(self, carry: SkillCarry, key: Key) -> SkillCarry:
        """Returns the skill for the next action, resampled after `period` actions."""
        if self.period is None:
            return carry
        expired = carry.age == self.period
        skill = jnp.where(expired, self.draw(key), carry.skill)
        return SkillCarry(skill, carry.age % self.period + 1)


def center_one_hot(one_hot: Array) -> Array:
    """Returns `one_hot` [..., n] with its zeros replaced by −1/(n − 1), so that it sums to 0."""
    count = one_hot.shape[-1]
    return (count * one_hot - 1) / (count - 1)


def compute_log_likelihood(logits: Array, one_hot: Array) -> Array:
    """Returns log q(z) = log softmax(logits)[z], [...], for `logits` and `one_hot` [..., n]."""
    chex.assert_equal_shape([logits, one_hot])
    return jnp.sum(one_hot * jax.nn.log_softmax(logits), -1)


def compute_discriminator_loss(logits: Array, one_hot: Array) -> Array:
    """Returns the scalar −E log q(z), for `logits` and `one_hot` [..., n]: DIAYN, SMM and PEAC."""
    return -compute_log_likelihood(logits, one_hot).mean()
