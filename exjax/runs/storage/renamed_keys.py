"""The keys of format 1 that format 2 renames, in stored configs and in checkpoints."""

from collections.abc import Mapping
from typing import NamedTuple

LEARNER = r"(agent|goal_agent)"
ENCODER = r"(encoder|scorer\.encoder|goal_agent)"


class RenamedKey(NamedTuple):
    parent: str  # A regular expression for the whole dotted path of the group that has the key.
    old: str
    new: str
    method: str | None = None  # If set, it applies to this method only.
    values: Mapping[str, str] = {}  # The new value for each renamed value.


SETTINGS = [
    RenamedKey("", "policies_see_waves", "policy_fourier_features"),
    RenamedKey("", "energy_sees_waves", "energy_fourier_features"),
    RenamedKey("", "candidates", "goal_candidate_count", method="tldr"),
    RenamedKey("", "finalists", "goal_top_k"),
    RenamedKey("", "rivals", "novelty_reference_count"),
    RenamedKey("", "go_explore", "exploration_switch_probability"),
    RenamedKey("hindsight", "future", "future_goal_probability"),
    RenamedKey("inputs", "fast_weight", "fast_feature_weight"),
    RenamedKey("inputs", "preset", "use_env_statistics"),
    RenamedKey("cnn", "centred", "centered"),
    RenamedKey("reward", "at", "reward_state", values={"first": "obs", "last": "next_obs"}),
    RenamedKey("reward", "paired", "antithetic_sampling"),
    RenamedKey("reward", "shape", "reward_transform"),
    RenamedKey("reward", "sharpness", "exponent_scale"),
    RenamedKey(rf"reward|plans|inverse|{LEARNER}", "average_rate", "ema_rate"),
    RenamedKey(r"plans|(.+[._])?net", "predicts", "prediction_type"),
    RenamedKey(r"agent\.critic", "normed", "use_layer_norm"),
    RenamedKey("agent", "sharpness", "inverse_temperature"),
    RenamedKey(r"agent\.energy_net", "damped", "scale_action_by_alpha"),
    RenamedKey(ENCODER, "softness", "softplus_scale"),
    RenamedKey(ENCODER, "gain", "output_scale"),
    RenamedKey(ENCODER, "multiplier", "initial_lagrange_multiplier"),
    RenamedKey(ENCODER, "multiplier_rate", "multiplier_learning_rate"),
    RenamedKey(r".+\.optimizer", "final", "final_learning_rate_fraction"),
    RenamedKey(r".+\.optimizer", "clip", "max_gradient_norm"),
    RenamedKey("scorer", "straight", "use_euclidean_distance"),
    RenamedKey("scorer", "memory", "history_length"),
    RenamedKey(
        "inverse",
        "view",
        "conditioning",
        values={"plain": "concatenated", "rebased": "relative_xy", "change": "delta"},
    ),
    RenamedKey("objective", "goal_within", "max_steps_to_goal"),
    RenamedKey("objective", "fall_reward", "terminal_reward"),
    RenamedKey(r"energy\.encoder", "reach", "max_target_offset"),
    RenamedKey("energy", "encoder_share", "encoder_step_fraction"),
    RenamedKey("energy", "predictor_share", "predictor_step_fraction"),
]

ARRAYS = [
    RenamedKey("", "tally", "metric_accumulator"),
    RenamedKey("", "actors", "rollout_states"),
    RenamedKey("buffer", "written", "step_count"),
    RenamedKey("buffer", "finished", "episode_count"),
    RenamedKey("buffer", "open_length", "current_episode_length"),
    RenamedKey(".*", "fit", "train_state"),
    RenamedKey(".*", "adam", "optimizer_state"),
    RenamedKey(".*", "batches", "batch_count"),
    RenamedKey(".*", "reacher", "goal_learner"),
    RenamedKey(".*", "forecaster", "predictor"),
    RenamedKey(".*", "Convolutions_0", "CNNEncoder_0"),
    RenamedKey(".*inputs", "changes", "delta_statistics"),
    RenamedKey(".*reward", "states", "state_denoiser"),
    RenamedKey(".*reward", "actions", "action_denoiser"),
    RenamedKey(".*plans", "spread", "offset_rms"),
    RenamedKey(".*inverse", "stride_size", "delta_rms"),
]
