"""AdamW on a schedule, for models that train for a set number of steps."""

from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax
from annotated_types import Ge, Lt

from exjax.networks.model import TrainState
from exjax.settings import STATIC, NonNegative, Positive, Settings, UnitInterval
from exjax.types import Array, PyTree

#: Names of parameters that get no gradient and must get no weight decay: `FourierFeatures`' own.
FIXED_PARAMETERS = ("frequencies",)


class AdamWConfig(Settings):
    learning_rate: Positive = 3e-4  # The peak learning rate.
    warmup: Annotated[float, Ge(0), Lt(1)] = 0.0  # The fraction of steps with linear warmup.
    #: The end of the cosine decay, as a fraction of `learning_rate`.
    final_learning_rate_fraction: UnitInterval = 0.0
    weight_decay: NonNegative = 0.0  # The decoupled weight decay.
    #: Clips the gradient's global norm. 0: no clipping.
    max_gradient_norm: Annotated[float, Ge(0), STATIC] = 0.0

    def compute_learning_rate(self, step: Array, total_steps: int) -> Array:
        # optax needs static step counts and `warmup` is traced, so each phase has length 1.
        warmup_steps = self.warmup * total_steps
        warmup = optax.linear_schedule(0.0, self.learning_rate, transition_steps=1)
        decay = optax.cosine_decay_schedule(
            self.learning_rate, decay_steps=1, alpha=self.final_learning_rate_fraction
        )
        return jnp.where(
            step + 1 < warmup_steps,
            warmup((step + 1) / warmup_steps),
            decay(jnp.maximum(step - warmup_steps, 0) / (total_steps - warmup_steps)),
        )

    def minimize_loss[Model](
        self, train_state: TrainState[Model], loss: Callable[[Model], Array], total_steps: int
    ) -> tuple[TrainState[Model], Array]:
        """Takes one of `total_steps` steps on `loss`. Returns the new state and the old loss."""
        if not isinstance(train_state.optimizer, str):
            return train_state.minimize_loss(loss, self.learning_rate)
        value, gradient = jax.value_and_grad(loss)(train_state.model)
        optimizer: Any = optax.named_chain(
            (
                "clip",
                optax.clip_by_global_norm(self.max_gradient_norm)
                if self.max_gradient_norm
                else optax.identity(),
            ),
            ("adam", optax.scale_by_adam()),
            ("decay", optax.add_decayed_weights(self.weight_decay, _get_decay_mask)),
            (
                "rate",
                optax.scale_by_learning_rate(
                    self.compute_learning_rate(train_state.steps, total_steps)
                ),
            ),
        )
        # Only Adam has state, so `TrainState` stores nothing else.
        state = optimizer.init(train_state.model) | {"adam": train_state.optimizer_state}
        updates, state = optimizer.update(gradient, state, train_state.model)
        return train_state.replace(
            model=optax.apply_updates(train_state.model, updates), optimizer_state=state["adam"]
        ), value


def _get_decay_mask(model: PyTree) -> PyTree:
    """Returns a tree that is true for each trained parameter."""
    return jax.tree.map_with_path(
        lambda path, _: jax.tree_util.keystr(path[-1:], simple=True) not in FIXED_PARAMETERS, model
    )
