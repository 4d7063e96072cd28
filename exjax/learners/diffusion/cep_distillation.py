"""ExDM's Algorithm 2: guide the frozen pre-trained policy towards high values, and distill it."""

import functools
import math
from typing import Annotated, ClassVar, Literal

import jax
import jax.numpy as jnp
from annotated_types import Ge
from flax import struct

from exjax.diffusion.denoising import Denoiser, NoiseSampler, condition_denoiser
from exjax.diffusion.sampler import sample_actions
from exjax.learners.base import DEFAULT_OPTIONS, CriticPart, InitOptions
from exjax.learners.cep import cep_loss, compute_softmax_value, distillation_loss, guided
from exjax.learners.diffusion.base import DiffusionLearner, DiffusionLearnerState
from exjax.learners.iql import IQLState
from exjax.networks.guidance import GuidanceNet, GuidanceNetConfig
from exjax.networks.model import Network, OptimizerName, TrainState
from exjax.settings import Count, NonNegativeInt, Positive
from exjax.types import Array, Batch, Key, Metrics
from exjax.utils.backend import get_microbatch_size


class GuidanceState(struct.PyTreeNode):
    prior: Network
    energy: TrainState[Network]


class CEPDistillationLearner(DiffusionLearner):
    """Trains the policy towards π(a | s) ∝ prior(a | s)·exp(Q(s, a)/β)."""

    beta: Positive = 1 / 3  # The temperature β.
    support_size: Annotated[Count, Ge(2)] = 32  # Actions sampled from the prior per state.
    #: Denoiser calls per support action. Too few underestimate the prior's variance.
    support_steps: Count = 15
    #: Further actions per state that train the energy, sampled around the replayed action. A tuned
    #: policy leaves the prior's samples behind, and the energy is otherwise untrained there.
    local_support_size: NonNegativeInt = 0
    local_support_noise: Positive = 0.3  # The standard deviation of those actions.
    #: The next state's value: IQL's V, or the softmax-weighted Q of its support.
    backup: Literal["iql", "softmax"] = "iql"
    noising: NoiseSampler = NoiseSampler()  # Diffusion times for the energy and the policy.
    energy_net: GuidanceNetConfig = GuidanceNetConfig()  # The guidance network.
    energy_optimizer: OptimizerName = "adam"  # The guidance network's optimizer.
    energy_learning_rate: Positive = 3e-4  # The guidance network's learning rate.
    energy_states: Count | None = None  # States per batch that train the energy. None: all.
    guidance_scale: Positive = 1.0  # Multiplies the energy's gradient. At 1 the guidance is exact.
    #: The actions for distillation: replayed ones, or support actions sampled by softmax(Q/β),
    #: which follow the target distribution.
    distil_on: Literal["support", "replayed"] = "support"

    policy_metric_names: ClassVar[tuple[str, ...]] = ("energy_loss", "policy_loss")

    def init(
        self, key: Key, obs_size: int, action_size: int, options: InitOptions = DEFAULT_OPTIONS
    ) -> DiffusionLearnerState:
        key, energy_key = jax.random.split(key)
        example = jnp.zeros(action_size), jnp.ones(()), jnp.zeros(obs_size)
        energy = Network.create(GuidanceNet(self.energy_net), energy_key, *example)
        state = super().init(key, obs_size, action_size, options)
        guide = GuidanceState(state.policy.model, TrainState.create(energy, self.energy_optimizer))
        return state.replace(guide=guide)

    def inherit(
        self, state: DiffusionLearnerState, pretrained: Network, critic: CriticPart = "none"
    ) -> DiffusionLearnerState:
        guide = state.guide.replace(prior=pretrained)
        return super().inherit(state, pretrained).replace(guide=guide)

    def sample_support(self, state: DiffusionLearnerState, obs: Array, key: Key) -> Array:
        """Returns prior samples, [support_size, ..., action_size].

        The prior is frozen, so they are sampled once per state and stored.
        """
        shape = (self.support_size, *obs.shape[:-1], state.action_size)
        return sample_actions(
            condition_denoiser(state.guide.prior, obs), key, shape, self.support_steps
        )

    def teacher(self, guide: GuidanceState, obs: Array) -> Denoiser:
        energy = functools.partial(guide.energy.model, obs=obs)
        return guided(condition_denoiser(guide.prior, obs), energy, self.guidance_scale)

    def fit_critics(self, critics: IQLState, batch: Batch) -> tuple[IQLState, Metrics]:
        if self.backup == "iql":
            return super().fit_critics(critics, batch)
        q = critics.compute_target_q(batch.next_obs, batch.extras["next_support"].swapaxes(0, 1))
        has_next_value = batch.extras["has_next_support"] | (batch.discount == 0)
        return self.critic.fit_q(
            critics, batch, compute_softmax_value(q, self.beta), has_next_value
        )

    def update_policy(
        self, state: DiffusionLearnerState, batch: Batch, key: Key
    ) -> tuple[DiffusionLearnerState, Metrics]:
        energy_key, choice_key, policy_key = jax.random.split(key, 3)
        obs, support = (x[: self.energy_states] for x in (batch.obs, batch.extras["support"]))
        if self.local_support_size:
            energy_key, local_key = jax.random.split(energy_key)
            local_support = self._sample_local_support(batch.action[: len(obs)], local_key)
            support = jnp.concatenate([support, local_support], axis=1)
        q = jax.lax.map(
            lambda row: state.critics.compute_target_q(*row),
            (obs, support),
            batch_size=get_microbatch_size(*support.shape[:2]),
        )
        energy, energy_loss = self.fit_energy(state.guide, obs, support, q, energy_key)
        state = state.replace(guide=state.guide.replace(energy=energy))

        if self.distil_on == "replayed":
            obs, actions = batch.obs, batch.action
        else:
            chosen = jax.random.categorical(choice_key, q[:, : self.support_size] / self.beta)
            actions = support[jnp.arange(len(obs)), chosen]
        policy, loss = self.update_student(state, obs, actions, policy_key)
        return state.replace(policy=policy), {"energy_loss": energy_loss, "policy_loss": loss}

    def fit_energy(
        self, guide: GuidanceState, obs: Array, support: Array, q: Array, key: Key
    ) -> tuple[TrainState[Network], Array]:
        """Takes one CEP step on `support` [states, actions, action_size] and its values `q`."""
        microbatch_size = math.gcd(len(obs), get_microbatch_size(*q.shape))
        obs, support, q = (x.reshape(-1, microbatch_size, *x.shape[1:]) for x in (obs, support, q))
        microbatches = (
            obs,
            support.swapaxes(1, 2),
            q.swapaxes(1, 2),
            jax.random.split(key, len(obs)),
        )
        return guide.energy.minimize_loss_in_microbatches(
            self._compute_energy_loss, microbatches, self.energy_learning_rate
        )

    def update_student(
        self, state: DiffusionLearnerState, obs: Array, actions: Array, key: Key
    ) -> tuple[TrainState[Network], Array]:
        draw_key, dropout_key = jax.random.split(key)
        guided_denoiser = self.teacher(state.guide, obs)
        (t,), (noise,) = self.noising.independent(draw_key, 1, actions.shape)
        return state.policy.minimize_loss(
            lambda net: distillation_loss(
                condition_denoiser(net, obs, dropout_key), guided_denoiser, actions, t, noise
            ),
            self.learning_rate,
        )

    def _sample_local_support(self, action: Array, key: Key) -> Array:
        """Returns [states, local_support_size, action_size] around `action`."""
        noise = jax.random.normal(key, (len(action), self.local_support_size, action.shape[-1]))
        return jnp.clip(action[:, None] + self.local_support_noise * noise, -1, 1)

    def _compute_energy_loss(
        self, energy: Network, microbatch: tuple[Array, Array, Array, Key]
    ) -> Array:
        obs, support, q, key = microbatch
        t, noise = self.noising.independent(key, len(support), support.shape[1:])
        return cep_loss(functools.partial(energy, obs=obs), support, q / self.beta, t[0], noise)
