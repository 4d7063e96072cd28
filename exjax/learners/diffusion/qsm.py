"""Q-score matching (Psenka et al., 2024): the policy's denoising direction is Q's gradient."""

from collections.abc import Callable

import chex
import jax

from exjax.diffusion.denoising import Denoiser, NoiseSampler, add_noise, condition_denoiser
from exjax.learners.diffusion.base import SingleLossDiffusionLearner
from exjax.learners.iql import IQLState
from exjax.networks.model import Network
from exjax.settings import Positive
from exjax.types import Array, Batch, Key


def compute_qsm_loss(
    denoiser: Denoiser,
    critic: Callable[[Array, Array], Array],
    obs: Array,
    action: Array,
    t: Array,
    noise: Array,
    q_weight: float | Array,
) -> Array:
    """Returns the scalar mean (−ε̂(a_t, t) − w·∇_a Q(s, a_t))², with Q the mean of the heads.

    Args:
        denoiser: ε̂ in the states `obs`.
        critic: From `obs` and actions to [heads, batch].
        obs: s, [batch, obs_size].
        action: The data's actions a, [batch, action_size].
        t: The diffusion times, [batch].
        noise: Standard normal, [batch, action_size].
        q_weight: The scalar w.
    """
    chex.assert_shape([action, t, noise], [(len(obs), None), (len(obs),), action.shape])
    noised = add_noise(action, t, noise)
    gradient = jax.grad(lambda a: critic(obs, a).mean(0).sum())(noised)
    return ((-denoiser(noised, t) - q_weight * gradient) ** 2).mean()


class QSM(SingleLossDiffusionLearner):
    q_weight: Positive = 10.0  # Multiplies the gradient of Q in the regression target.

    def loss(self, policy: Network, critics: IQLState, batch: Batch, key: Key) -> Array:
        draw_key, dropout_key = jax.random.split(key)
        (t,), (noise,) = NoiseSampler().independent(draw_key, 1, batch.action.shape)
        denoiser = condition_denoiser(policy, batch.obs, dropout_key)
        return compute_qsm_loss(
            denoiser, critics.q.model, batch.obs, batch.action, t, noise, self.q_weight
        )
