"""DIAYN (Eysenbach et al., 2019): a discriminator's log-likelihood of the skill given the state."""

import math

from exjax.networks.model import Network, TrainState, mlp
from exjax.rewards.base import LearnedReward
from exjax.rewards.skills import (
    SkillCount,
    Skills,
    compute_discriminator_loss,
    compute_log_likelihood,
)
from exjax.settings import Count
from exjax.types import Array, Batch, Key, Spec


def compute_diayn_reward(logits: Array, skills: Array) -> Array:
    """Returns log q(z | s) − log p(z) for a uniform p, [batch].

    Args:
        logits: The discriminator's output, [batch, skills].
        skills: z, one-hot [batch, skills].
    """
    return compute_log_likelihood(logits, skills) + math.log(logits.shape[-1])


class DIAYN(LearnedReward):
    skill_size: SkillCount = 16  # The number of skills.
    skill_period: Count = 50  # Steps between resamplings of the skill.

    @property
    def skills(self) -> Skills:
        return Skills("one_hot", self.skill_size, self.skill_period)

    def model(self, key: Key, spec: Spec) -> Network:
        return mlp(key, spec.obs_size, self.width, self.width, self.skill_size)

    def loss(self, model: Network, batch: Batch, key: Key) -> Array:
        return compute_discriminator_loss(model(batch.next_obs), batch.extras["skill"])

    def reward(self, state: TrainState[Network], batch: Batch, key: Key) -> Array:
        return compute_diayn_reward(state.model(batch.next_obs), batch.extras["skill"])
