"""IDQL (Hansen-Estruch et al., 2023): clone the data, and act with the best of a few samples."""

import jax.numpy as jnp

from exjax.diffusion.denoising import compute_diffusion_bc_loss, condition_denoiser
from exjax.diffusion.sampler import sample_actions
from exjax.learners.diffusion.base import DiffusionLearnerState, SingleLossDiffusionLearner
from exjax.learners.iql import IQLState
from exjax.networks.model import Network
from exjax.settings import Count
from exjax.types import Array, Batch, Key


class IDQL(SingleLossDiffusionLearner):
    candidates: Count = 4  # Actions sampled per decision, of which the highest Q is taken.

    def loss(self, policy: Network, critics: IQLState, batch: Batch, key: Key) -> Array:
        return compute_diffusion_bc_loss(policy, batch.obs, batch.action, key)

    def act(
        self, state: DiffusionLearnerState, obs: Array, key: Key, explore: bool | Array
    ) -> Array:
        shape = (self.candidates, *obs.shape[:-1], state.action_size)
        actions = sample_actions(
            condition_denoiser(state.policy.model, obs), key, shape, self.sampler_steps
        )
        best = state.critics.compute_target_q(obs, actions).argmax(0)
        return jnp.take_along_axis(actions, best[None, ..., None], axis=0)[0]
