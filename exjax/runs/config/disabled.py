"""Finds the built-in settings that another setting or the method disables."""

from collections.abc import Iterator
from typing import Any

from exjax.agents.explorer import Explorer
from exjax.agents.finetuning.diffusion import DiffusionFineTuner
from exjax.agents.finetuning.gaussian import FineTuner
from exjax.agents.metra import METRA
from exjax.agents.offline_policy import OfflinePolicy
from exjax.agents.planner.agent import Planner
from exjax.agents.planner.distance_scorer import TemporalDistanceScorer
from exjax.agents.tldr import TLDR
from exjax.agents.waypoints import WaypointPlanner
from exjax.learners.annealing import Annealing
from exjax.learners.diffusion.cep_distillation import CEPDistillationLearner
from exjax.learners.diffusion.idql import IDQL
from exjax.learners.sac import MaxEntropyLearner
from exjax.networks.score import ScoreNetConfig
from exjax.preprocessing.observations import ObservationPreprocessor
from exjax.preprocessing.rewards import TaskRewardNormalizer
from exjax.rewards.base import Reward, SingleStateReward
from exjax.rewards.exdm import ExDM
from exjax.runs.config import validation
from exjax.settings import Settings
from exjax.types import Spec

#: The key of a disabled setting or group, the key of the setting that disables it, and the reason.
type DisabledSetting = tuple[str, str, str]

REWARD_SCALING_KEYS = ["reward.scale", "reward.scaling", "reward.scaling_rate"]
#: Read only by updates. Network sizes and `inputs` also affect the state that fine-tuning inherits.
UPDATE_KEYS = [
    *("n_step", "discount", "recency", "finished_only", *REWARD_SCALING_KEYS),
    *("agent.learning_rate", "agent.target_rate", "agent.actor_every", "agent.action_penalty"),
    *("agent.noise", "agent.noise_clip", "agent.target_entropy", "agent.ema_rate"),
    *("agent.annealing", "agent.critic_optimizer"),
]


def find_disabled_settings(
    settings: Settings, spec: Spec, prefix: str = ""
) -> Iterator[DisabledSetting]:
    if not type(settings).__module__.startswith("exjax."):
        return  # A user's subclass may read any of its settings.
    for keys, switch, condition in _list_disabled_groups(settings, spec):
        for key in keys:
            yield prefix + key, prefix + switch, condition.format(prefix + switch)
    for key, name in validation.get_config_keys(type(settings)).items():
        if isinstance(child := getattr(settings, name), Settings):
            yield from find_disabled_settings(child, spec, f"{prefix}{key}.")


def _list_disabled_groups(settings: Any, spec: Spec) -> Iterator[tuple[list[str], str, str]]:
    """Yields (keys, switch key, reason). `{}` in the reason is the switch's full key."""
    if isinstance(getattr(settings, "inputs", None), ObservationPreprocessor):
        if not isinstance(settings, TLDR):
            # METRA's configs share `inputs` with TLDR's, so a copy of one may list it.
            switch = "inputs" if isinstance(settings, METRA) else "method"
            yield ["inputs.fast_feature_weight"], switch, "only the method tldr reads it"
        if spec.pixels:
            yield ["inputs.wrap_angles"], "env", "the observations of {} are images"
    if isinstance(settings, TLDR | METRA) and not spec.pixels:
        yield ["cnn"], "env", "the observations of {} are not images"

    if isinstance(settings, Explorer) and settings.reward.acts_uniformly:
        yield UPDATE_KEYS, "reward.name", "{} is 'random', which does not learn"
        keys = ["terminal_value", "max_time_scale"]
        yield keys, "reward.name", "{} is 'random', which does not learn"
    if isinstance(settings, Explorer):
        if not isinstance(settings.reward, SingleStateReward):
            keys = ["slow_novelty", "fast_novelty_weight"]
            yield keys, "reward.name", "{} is not a reward of one state"
        elif not settings.slow_novelty:
            yield ["fast_novelty_weight"], "slow_novelty", "{} is false"
    if isinstance(settings, FineTuner | DiffusionFineTuner):
        keys = [*REWARD_SCALING_KEYS, "reward.learning_rate"]
        yield keys, "reward.name", "fine-tuning uses the task's reward; see task_reward"
    if isinstance(settings, FineTuner) and not settings.fits_skill:
        yield ["networks.reward"], "reward.name", "fine-tuning does not use the reward's networks"
    if isinstance(settings, DiffusionFineTuner):
        yield ["agent.net"], "method", "the policy's network is reward.action_net"
    if isinstance(settings, TLDR):
        if not settings.goal_learner.uses_reward:
            yield ["goal_discount"], "goal_agent.name", "{} is 'qrl', which has no discount"
        if settings.goal_reward == "sparse" and not settings.heading:
            yield ["straight_weight"], "goal_reward", "{} is 'sparse' and heading is 0"
    if isinstance(settings, OfflinePolicy) and not settings.learner.uses_reward:
        keys = ["task_reward", "rescale_rewards", "discount"]
        keys += ["n_step"] if settings.n_step > 1 else []  # Cloning does read single steps.
        yield keys, "agent.name", "{} is 'bc', which has no critic"
    if isinstance(settings, Planner):
        if not settings.gate.on:
            yield ["gate.keep", "gate.penalty"], "gate.on", "{} is false"
        if not settings.objective.is_goal_task(spec):
            yield ["objective.max_steps_to_goal"], "objective.goal", "the task has no goal; see {}"
        else:
            yield ["objective.terminal_reward"], "objective.goal", "the task has a goal; see {}"

    if isinstance(settings, ObservationPreprocessor):
        if not settings.standardize:
            yield ["clip", "scale_invariant"], "standardize", "{} is false"
        if not settings.frequencies:
            yield ["adapt_frequencies"], "frequencies", "{} is 0"
        if not settings.favour_slow:
            yield ["fast_feature_weight"], "favour_slow", "{} is false"
    if isinstance(settings, ObservationPreprocessor | ScoreNetConfig) and not settings.frequencies:
        yield ["frequency_scale"], "frequencies", "{} is 0"
    if isinstance(settings, ScoreNetConfig) and not settings.blocks:
        yield ["hidden", "dropout"], "blocks", "{} is 0"
    if isinstance(settings, Reward) and settings.scaling == "none":
        yield ["scaling_rate"], "scaling", "{} is 'none'"
    if isinstance(settings, TaskRewardNormalizer) and settings.scaling == "none":
        yield ["rate"], "scaling", "{} is 'none'"
    if isinstance(settings, ExDM):
        if settings.reward_transform != "exponential":
            yield ["exponent_scale"], "reward_transform", "{} is not 'exponential'"
        if not settings.action_score:
            yield ["action_net"], "action_score", "{} is false"
    if isinstance(settings, MaxEntropyLearner) and not settings.learns_temperature:
        yield ["target_entropy"], "learns_temperature", "{} is false"
    if isinstance(settings, CEPDistillationLearner) and settings.backup == "softmax":
        yield ["critic.expectile"], "backup", "{} is 'softmax'"
    if isinstance(settings, CEPDistillationLearner) and not settings.local_support_size:
        yield ["local_support_noise"], "local_support_size", "{} is 0"
    if isinstance(settings, Annealing) and settings.updates is None:
        yield ["final_factor"], "updates", "{} is None"
    if isinstance(settings, IDQL):
        yield ["evaluation_temperature"], "name", "{} is 'idql', which ranks distinct samples"
    if isinstance(settings, WaypointPlanner) and not settings.landmark_count:
        yield ["transition_count", "lookahead", "stall_timeout"], "landmark_count", "{} is 0"
    if isinstance(settings, TemporalDistanceScorer) and not settings.trail_weight:
        yield ["history_length"], "trail_weight", "{} is 0"
