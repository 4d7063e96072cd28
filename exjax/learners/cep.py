"""Contrastive energy prediction (Lu et al., 2023): sampling from prior(a)·exp(Q(a)/β).

An energy is any function (a_t, t) -> f. At the optimum f = log E[exp(Q(a)/β) | a_t] + const, so
its gradient turns the prior's score into the product's, at every noise level.
"""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp

from exjax.diffusion.denoising import VP_SCHEDULE, Denoiser, NoiseSchedule, add_noise
from exjax.types import Array

Energy = Callable[[Array, Array], Array]


def cep_loss(
    energy: Energy,
    support: Array,
    logits: Array,
    t: Array,
    noise: Array,
    schedule: NoiseSchedule = VP_SCHEDULE,
) -> Array:
    """Returns Eq. 13, the scalar mean over states of −Σ_i softmax_i(Q/β)·log softmax_i f(a_tⁱ, t).

    Args:
        energy: f, from noised `support` and `t` to [actions, states].
        support: Actions drawn from the prior, [actions, states, action_size].
        logits: Q/β of `support`, [actions, states].
        t: One diffusion time for each state, [states].
        noise: Standard normal, of the shape of `support`.
        schedule: The prior's noise schedule.
    """
    chex.assert_equal_shape([support, noise])
    chex.assert_shape([logits, t], [support.shape[:2], support.shape[1:2]])
    f = energy(add_noise(support, t, noise, schedule), t)
    chex.assert_equal_shape([f, logits])
    return -jnp.sum(jax.nn.softmax(logits, axis=0) * jax.nn.log_softmax(f, axis=0), axis=0).mean()


def guided(
    prior: Denoiser,
    energy: Energy,
    scale: float | Array = 1.0,
    schedule: NoiseSchedule = VP_SCHEDULE,
) -> Denoiser:
    """Returns the denoiser ε(a_t, t) = ε_prior(a_t, t) − scale·σ_t·∇f(a_t, t).

    Args:
        prior: ε_prior, from a_t of shape [..., action_size] and t to the shape of a_t.
        energy: f, from a_t and t to [...].
        scale: At 1 the guidance is exact. Above 1 it sharpens the distribution.
        schedule: The prior's noise schedule.
    """

    def predict_guided_noise(x: Array, t: Array) -> Array:
        gradient, predicted = jax.grad(lambda x: energy(x, t).sum())(x), prior(x, t)
        chex.assert_equal_shape([x, predicted])
        return predicted - scale * schedule.sigma(t)[..., None] * gradient

    return predict_guided_noise


def distillation_loss(
    student: Denoiser,
    teacher: Denoiser,
    actions: Array,
    t: Array,
    noise: Array,
    schedule: NoiseSchedule = VP_SCHEDULE,
) -> Array:
    """Returns Eq. 14, the scalar mean ‖ε_student(a_t, t) − ε_teacher(a_t, t)‖².

    Args:
        student: The denoiser to train.
        teacher: The denoiser to match, which gets no gradient.
        actions: a, [batch, action_size].
        t: The diffusion times, [batch].
        noise: Standard normal, [batch, action_size].
        schedule: The noise schedule of both denoisers.
    """
    chex.assert_equal_shape_suffix([actions, noise], 1)
    noised = add_noise(actions, t, noise, schedule)
    predicted, target = student(noised, t), jax.lax.stop_gradient(teacher(noised, t))
    chex.assert_shape([noised, predicted, target], jnp.broadcast_shapes(actions.shape, noise.shape))
    return jnp.sum((predicted - target) ** 2, -1).mean()


def compute_softmax_value(q: Array, beta: float | Array) -> Array:
    """Returns V = Σ_i softmax_i(Q/β)·Q_i, of shape [states]: the guided policy's value.

    Args:
        q: Q of actions drawn from the prior, [actions, states].
        beta: The scalar temperature β.
    """
    chex.assert_rank([q, beta], [2, 0])
    return jnp.sum(jax.nn.softmax(q / beta, axis=0) * q, axis=0)
