"""PEAC (Ying et al., 2024): a reward for behavior from which the embodiment is hard to infer."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from exjax.data.buffer import Buffer, BufferIndex
from exjax.errors import InputError
from exjax.networks.layers import apply_dense
from exjax.networks.model import Network, TrainState
from exjax.rewards.base import LearnedReward
from exjax.rewards.skills import compute_discriminator_loss, compute_log_likelihood
from exjax.settings import Count
from exjax.types import Array, Batch, Key, PyTree, Spec


class BodyClassifier(nn.Module):
    """A GRU over [time, batch, ...], which skips steps that are not `present`."""

    width: int
    bodies: int

    @nn.compact
    def __call__(self, obs: Array, action: Array, present: Array) -> Array:
        cell, hidden = nn.GRUCell(self.width), jnp.zeros((obs.shape[1], self.width))
        for inputs, is_present in zip(jnp.concatenate([obs, action], -1), present, strict=True):
            hidden = jnp.where(is_present[:, None], cell(hidden, inputs)[0], hidden)
        return apply_dense(nn.relu(hidden), self.bodies)


def compute_peac_reward(logits: Array, embodiments: Array) -> Array:
    """Returns −log q(e | history), [batch].

    Args:
        logits: The classifier's output, [batch, embodiments].
        embodiments: e, one-hot [batch, embodiments].
    """
    return -compute_log_likelihood(logits, embodiments)


def _predict_embodiment(classifier: Network, batch: Batch) -> tuple[Array, Array]:
    """Returns the logits and the one-hot labels."""
    history = batch.extras["history"]
    logits = classifier(history.obs, history.action, history.extras["present"])
    return logits, jax.nn.one_hot(batch.extras["body"], logits.shape[-1])


class PEAC(LearnedReward):
    history: Count = 10  # The number of past steps that the classifier reads.

    def model(self, key: Key, spec: Spec) -> Network:
        if spec.bodies < 2:
            raise InputError(f"peac needs an environment with several bodies; bodies={spec.bodies}")
        example = jnp.zeros((1, 1, spec.obs_size)), jnp.zeros((1, 1, spec.action_size))
        present = jnp.ones((1, 1), bool)
        return Network.create(BodyClassifier(self.width, spec.bodies), key, *example, present)

    def gather(
        self, buffer: Buffer, index: BufferIndex, draw: Callable[[Key], Batch], key: Key
    ) -> dict[str, PyTree]:
        """Returns the `history` steps before `index`, masked outside the episode and buffer."""
        max_lag = jnp.minimum(
            buffer.at(index)[0].time, index.step - buffer.get_oldest_step()[index.env]
        )

        def get_lagged_batch(lag: Array) -> Batch:
            lagged_index = BufferIndex(index.env, index.step - jnp.minimum(lag, max_lag))
            return buffer.get_n_step_batch(lagged_index, 1, 1.0).with_extras(present=lag <= max_lag)

        return {"history": jax.vmap(get_lagged_batch)(jnp.arange(self.history, 0, -1))}

    def loss(self, model: Network, batch: Batch, key: Key) -> Array:
        return compute_discriminator_loss(*_predict_embodiment(model, batch))

    def reward(self, state: TrainState[Network], batch: Batch, key: Key) -> Array:
        return compute_peac_reward(*_predict_embodiment(state.model, batch))
