"""SAGE's energy: two training stages, and two baselines for the feasibility test."""

import functools
from collections.abc import Callable
from typing import Annotated, NamedTuple

import chex
import jax
import jax.numpy as jnp
from annotated_types import Gt, Lt
from flax import struct

from exjax.data import trajectory_sampling
from exjax.data.buffer import Buffer, BufferIndex
from exjax.errors import InputError
from exjax.networks.model import Network, TrainState, mlp, update_if
from exjax.sage import feasibility
from exjax.sage.feasibility import Windows
from exjax.sage.jepa import JEPA, JEPAState
from exjax.sage.predictor import LatentDynamicsLearner, LatentDynamicsState
from exjax.settings import STATIC, Count, Settings
from exjax.types import Array, Features, Key, Metrics

StageFraction = Annotated[float, Gt(0), Lt(1), STATIC]


class WindowSplits(NamedTuple):
    """The start indices of windows for each training stage, and for the test."""

    encoder: trajectory_sampling.IndexSampler
    predictor: trajectory_sampling.IndexSampler
    held_out: trajectory_sampling.IndexSampler


def compute_state_forward_errors(
    model: Callable[[Array, Array], Array], features: Features, windows: Windows
) -> Array:
    """Returns mean_j |f(s_t, a_t) − (s_{t+1} − s_t)|_j, [window, steps].

    Args:
        model: f, from features and actions to the change of state.
        features: From states to the input of `model`.
        windows: States [window, steps + 1, obs] and actions [window, steps, action].
    """
    states, actions = windows
    predicted, target = model(features(states[:, :-1]), actions), jnp.diff(states, axis=1)
    chex.assert_equal_shape([predicted, target])
    return jnp.abs(predicted - target).mean(-1)


class BaselineModels(NamedTuple):
    random_encoder: Network
    random_latent: LatentDynamicsState
    state_forward: TrainState[Network]

    def compute_latent_errors(self, features: Features, windows: Windows) -> Array:
        latents = self.random_encoder(features(windows.states))
        return self.random_latent.compute_errors(latents, windows.actions)


class EnergyState(struct.PyTreeNode):
    jepa: JEPAState
    predictor: LatentDynamicsState
    baselines: BaselineModels | None


class Energy(Settings):
    """The encoder and the latent dynamics model. All states are scaled observations."""

    encoder: JEPA = JEPA()  # The first stage: the state encoder.
    predictor: LatentDynamicsLearner = LatentDynamicsLearner()  # The second stage.
    #: Steps between the predictor's states. None: the planner's stride. The authors use 1.
    stride: Count | None = None
    #: Fraction of the run's steps that train the encoder.
    encoder_step_fraction: StageFraction = 0.2
    predictor_step_fraction: StageFraction = 0.2  # Fraction that then train the predictor.
    baselines: bool = True  # Also trains a state-space model and one on random latents.
    test_windows: Count = 2048  # The number of held-out windows in the feasibility test.

    def check_consistency(self) -> None:
        if self.encoder_step_fraction + self.predictor_step_fraction > 1 + 1e-9:
            raise InputError(
                f"encoder_step_fraction={self.encoder_step_fraction} and "
                f"predictor_step_fraction={self.predictor_step_fraction} add up to more than 1"
            )

    def init(self, key: Key, obs_size: int, action_size: int, features: Features) -> EnergyState:
        keys, example = jax.random.split(key, 3), features(jnp.zeros(obs_size))
        jepa = self.encoder.init(keys[0], example)
        predictor = self.predictor.init(keys[1], self.encoder.net.width, action_size)
        width = self.encoder.width
        forward = mlp(keys[2], len(example) + action_size, width, width, obs_size)
        baselines = BaselineModels(jepa.teacher, predictor, TrainState.create(forward))
        return EnergyState(jepa, predictor, baselines if self.baselines else None)

    def get_window_lengths(self, stride: int) -> tuple[int, int]:
        """Returns the encoder's and the predictor's window lengths, in environment steps."""
        encoder = self.encoder.window + self.encoder.max_target_offset - 1
        return encoder, self.predictor.window * (self.stride or stride)

    def split(self, buffer: Buffer, stride: int) -> WindowSplits:
        """Returns the training and held-out window starts of `buffer`."""
        encoder, predictor = trajectory_sampling.split_windows(
            buffer, *self.get_window_lengths(stride)
        )
        return WindowSplits(encoder[0], *predictor)

    def get_windows(self, buffer: Buffer, index: BufferIndex, stride: int) -> Windows:
        """Returns the predictor's windows that start at `index`."""
        offsets = (self.stride or stride) * jnp.arange(self.predictor.window + 1)
        actions = trajectory_sampling.gather_actions(buffer, index, offsets[:-1])
        return Windows(trajectory_sampling.gather_states(buffer, index, offsets), actions)

    def sample_held_out(
        self, buffer: Buffer, splits: WindowSplits, stride: int, key: Key
    ) -> tuple[Windows, Array]:
        """Returns held-out windows, and for each another's actions, or its own if they overlap."""
        index = splits.held_out.draw(key, self.test_windows)
        clean = self.get_windows(buffer, index, stride)
        disjoint = (
            jnp.abs(index.step - jnp.roll(index.step, 1)) > self.get_window_lengths(stride)[1]
        )
        donor_actions = jnp.roll(clean.actions, 1, axis=0)
        return clean, jnp.where(disjoint[:, None, None], donor_actions, clean.actions)

    def sample(
        self, buffer: Buffer, splits: WindowSplits, stride: int, key: Key
    ) -> tuple[Array, Windows]:
        """Returns unscaled batches: the encoder's states and the predictor's windows."""
        encoder_key, predictor_key = jax.random.split(key)
        index = splits.encoder.draw(encoder_key, self.encoder.batch_size)
        states = trajectory_sampling.gather_states(
            buffer, index, jnp.arange(self.get_window_lengths(stride)[0] + 1)
        )
        index = splits.predictor.draw(predictor_key, self.predictor.batch_size)
        return states, self.get_windows(buffer, index, stride)

    def update(
        self,
        state: EnergyState,
        features: Features,
        batch: tuple[Array, Windows],
        key: Key,
        total: int,
    ) -> tuple[EnergyState, Metrics]:
        """Takes one step of the active stage, of `total` in the run. Other losses are NaN."""
        encoder_steps, predictor_steps = (
            max(round(fraction * total), 1)
            for fraction in (self.encoder_step_fraction, self.predictor_step_fraction)
        )
        trains_encoder = state.jepa.student.steps < encoder_steps
        trains_predictor = ~trains_encoder & (state.predictor.train_state.steps < predictor_steps)
        states, windows = batch
        jepa, loss = update_if(
            trains_encoder,
            lambda jepa: self.encoder.update(jepa, features, states, key, encoder_steps),
            state.jepa,
        )
        update = functools.partial(self._fit_predictors, features, windows, key, predictor_steps)
        state, metrics = update_if(trains_predictor, update, state.replace(jepa=jepa))
        return state, metrics | {"jepa_loss": loss}

    def errors(self, state: EnergyState, features: Features, windows: Windows) -> Array:
        """Returns the prediction errors, [window, steps]. A plan's energy is their mean."""
        latents = state.jepa.teacher(features(windows.states))
        return state.predictor.compute_errors(latents, windows.actions)

    def test(
        self, state: EnergyState, features: Features, clean: Windows, donor_actions: Array, key: Key
    ) -> Metrics:
        """Returns the energy's AUROC for each corruption, and the baselines' for the swap."""
        corrupted = feasibility.perturb_windows(clean, donor_actions, key)
        energy_fn = functools.partial(self.errors, state, features)
        cases = {
            "auroc": (energy_fn, "swap"),
            "auroc_action_noise": (energy_fn, "action_noise"),
            "auroc_displaced": (energy_fn, "displaced"),
        }
        if baselines := state.baselines:
            forward_model = baselines.state_forward.model
            forward_fn = functools.partial(compute_state_forward_errors, forward_model, features)
            latent_fn = functools.partial(baselines.compute_latent_errors, features)
            cases["auroc_state_forward"] = forward_fn, "swap"
            cases["auroc_random_latent"] = latent_fn, "swap"
        return {
            name: feasibility.compute_corruption_auroc(error_fn, clean, corrupted[corruption])
            for name, (error_fn, corruption) in cases.items()
        }

    def _fit_predictors(
        self, features: Features, windows: Windows, key: Key, total_steps: int, state: EnergyState
    ) -> tuple[EnergyState, Metrics]:
        def update_predictor(
            predictor: LatentDynamicsState, encoder: Network
        ) -> tuple[LatentDynamicsState, Array]:
            latents = encoder(features(windows.states))
            return self.predictor.update(predictor, latents, windows.actions, key, total_steps)

        predictor, loss = update_predictor(state.predictor, state.jepa.teacher)
        state = state.replace(predictor=predictor)
        if (baselines := state.baselines) is None:
            return state, {"predictor_loss": loss}

        random_latent, _ = update_predictor(baselines.random_latent, baselines.random_encoder)
        forward, _ = self.predictor.optimizer.minimize_loss(
            baselines.state_forward,
            lambda model: compute_state_forward_errors(model, features, windows).mean(),
            total_steps,
        )
        baselines = BaselineModels(baselines.random_encoder, random_latent, forward)
        return state.replace(baselines=baselines), {"predictor_loss": loss}
