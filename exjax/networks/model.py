"""A network with its parameters, and one optimizer step on any tree of them."""

from collections.abc import Callable
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct

from exjax.networks.layers import MLP
from exjax.networks.soap import scale_by_soap
from exjax.types import Array, Key, Metrics, PyTree
from exjax.utils.tree_utils import make_zeros_like, reduce_any_across_vmap

OptimizerName = Literal["adam", "soap"]
type Optimizer = OptimizerName | optax.GradientTransformation
_DIRECTIONS = {"adam": optax.scale_by_adam(), "soap": scale_by_soap()}


class Network(struct.PyTreeNode):
    """A callable pytree: differentiate with respect to it, and its parameters get the gradient."""

    module: nn.Module = struct.field(pytree_node=False)
    params: PyTree
    #: The flattened example inputs, as shapes. Without them the module cannot be overridden.
    input_spec: tuple[tuple[Any, ...], Any] | None = struct.field(pytree_node=False, default=None)

    @classmethod
    def create(cls, module: nn.Module, key: Key, *example_inputs: Any) -> Network:
        leaves, treedef = jax.tree.flatten(example_inputs)
        shapes = [
            jax.ShapeDtypeStruct(x.shape, x.dtype) if hasattr(x, "shape") else x for x in leaves
        ]
        return cls(module, module.init(key, *example_inputs)["params"], (tuple(shapes), treedef))

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self.module.apply({"params": self.params}, *inputs, **options)


def mlp(key: Key, *sizes: int) -> Network:
    """Returns an initialized MLP with the layer `sizes`, starting with the input's."""
    return Network.create(MLP(sizes[1:]), key, jnp.zeros(sizes[0]))


class CustomOptimizerState(struct.PyTreeNode):
    count: Array
    inner: optax.OptState


class TrainState[Model](struct.PyTreeNode):
    """A model (any pytree of networks and arrays) with its optimizer's state."""

    model: Model
    optimizer_state: Any  # A built-in optimizer's moments, or a `CustomOptimizerState`.
    #: An optax optimizer has its own learning rate, so the `learning_rate` arguments are unused.
    optimizer: Optimizer = struct.field(pytree_node=False, default="adam")

    @classmethod
    def create(cls, model: Model, optimizer: Optimizer = "adam") -> TrainState[Model]:
        if isinstance(optimizer, str):
            return cls(model, _DIRECTIONS[optimizer].init(model), optimizer)
        return cls(model, CustomOptimizerState(jnp.int32(0), optimizer.init(model)), optimizer)

    def reset_model(self, model: Model) -> TrainState[Model]:
        """Returns `model` with the same optimizer, in its initial state."""
        return TrainState.create(model, self.optimizer)

    def minimize_loss(
        self, loss: Callable[[Model], Array], learning_rate: float | Array
    ) -> tuple[TrainState[Model], Array]:
        """Takes one optimizer step on `loss`. Returns the new state and the loss before it."""
        value, gradient = jax.value_and_grad(loss)(self.model)
        return self.apply_gradients(gradient, learning_rate), value

    def minimize_loss_with_aux(
        self, loss: Callable[[Model], tuple[Array, PyTree]], learning_rate: float | Array
    ) -> tuple[TrainState[Model], Array, PyTree]:
        """As `minimize_loss`, for a `loss` that returns (scalar, aux). Also returns aux."""
        (value, aux), gradient = jax.value_and_grad(loss, has_aux=True)(self.model)
        return self.apply_gradients(gradient, learning_rate), value, aux

    def minimize_loss_in_microbatches(
        self,
        loss: Callable[[Model, PyTree], Array],
        microbatches: PyTree,
        learning_rate: float | Array,
    ) -> tuple[TrainState[Model], Array]:
        """As `minimize_loss`, accumulating the mean gradient over axis 0 of `microbatches`."""

        def accumulate_gradient(total: Model, microbatch: PyTree) -> tuple[Model, Array]:
            value, gradient = jax.value_and_grad(loss)(self.model, microbatch)
            return jax.tree.map(jnp.add, total, gradient), value

        total, values = jax.lax.scan(accumulate_gradient, make_zeros_like(self.model), microbatches)
        gradient = jax.tree.map(lambda x: x / len(values), total)
        return self.apply_gradients(gradient, learning_rate), values.mean()

    def apply_gradients(self, gradient: Model, learning_rate: float | Array) -> TrainState[Model]:
        if not isinstance(self.optimizer, str):
            updates, inner = self.optimizer.update(gradient, self.optimizer_state.inner, self.model)
            # Weight decay would otherwise shrink frozen arrays, such as RND's target.
            updates = jax.tree.map(lambda u, g: u * jnp.any(g != 0), updates, gradient)
            state = CustomOptimizerState(optax.safe_increment(self.steps), inner)
            return self.replace(
                model=optax.apply_updates(self.model, updates), optimizer_state=state
            )
        direction, moments = _DIRECTIONS[self.optimizer].update(gradient, self.optimizer_state)
        model = jax.tree.map(lambda p, d: p - learning_rate * d, self.model, direction)
        return self.replace(model=model, optimizer_state=moments)

    @property
    def steps(self) -> Array:
        """The number of optimizer steps taken."""
        return self.optimizer_state.count


class EMATrainState(struct.PyTreeNode):
    """A network's training state, and the moving average of its weights for inference."""

    train_state: TrainState[Network]
    average: Network

    @classmethod
    def create(cls, network: Network) -> EMATrainState:
        return cls(TrainState.create(network), network)

    def reset_model(self, network: Network) -> EMATrainState:
        """Returns `network` as both copies, with the same optimizer in its initial state."""
        return EMATrainState(self.train_state.reset_model(network), network)

    def update_ema(self, train_state: TrainState[Network], rate: float | Array) -> EMATrainState:
        """Averages in `train_state`. Early rates exceed `rate`, to drop the initial weights."""
        return EMATrainState(
            train_state,
            compute_polyak_average(
                self.average, train_state.model, jnp.maximum(rate, 10 / (train_state.steps + 9))
            ),
        )


def update_if[Model](
    condition: Array,
    step: Callable[[Model], tuple[Model, PyTree]],
    model: Model,
    default_metrics: PyTree = None,
) -> tuple[Model, PyTree]:
    """Returns `step(model)` if `condition`, else `model` and `default_metrics` (by default, NaN).

    Under `vmap`, `step` runs for every element if `condition` is true for any.
    """
    step = jax.jit(step)  # So that it is traced once.
    if default_metrics is None:
        default_metrics = optax.tree.full_like(jax.eval_shape(step, model)[1], jnp.nan)
    return jax.lax.cond(
        reduce_any_across_vmap(condition), step, lambda m: (m, default_metrics), model
    )


def update_periodically[Model](
    period: int,
    count: Array,
    step: Callable[[Model], tuple[Model, Metrics]],
    model: Model,
    last_metrics: Metrics,
) -> tuple[Model, Metrics]:
    """Runs `step` if `count` is a multiple of `period`, and else returns `last_metrics`."""
    return step(model) if period == 1 else update_if(count % period == 0, step, model, last_metrics)


def init_metrics(*names: str) -> Metrics:
    return {name: jnp.float32(0) for name in names}


def remove_optimizer_state(tree: PyTree) -> PyTree:
    def is_train_state(node: PyTree) -> bool:
        return isinstance(node, TrainState)

    return jax.tree.map(
        lambda node: TrainState(node.model, ()) if is_train_state(node) else node,
        tree,
        is_leaf=is_train_state,
    )


def compute_polyak_average[Model](target: Model, online: Model, rate: float | Array) -> Model:
    """Returns the Polyak average `target` + `rate`·(`online` − `target`)."""
    return jax.tree.map(lambda old, new: old + rate * (new - old), target, online)
