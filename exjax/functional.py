"""Every equation as a pure function of arrays: losses, targets, rewards, samplers and the gate.

These are the functions that the built-in agents call. Under `jax.jit`, sizes and switches must be
static. Where an equation evaluates a network, it takes a callable, such as
`functools.partial(module.apply, params)`.
"""

from exjax.agents.metra import compute_metra_encoder_loss, compute_metra_reward
from exjax.agents.planner.distance_scorer import (
    compute_goal_distance_score,
    compute_revisit_penalty,
)
from exjax.agents.planner.inverse_dynamics import make_inverse_dynamics_condition
from exjax.agents.planner.scorers import (
    compute_plan_critic_loss,
    compute_value_scorer_loss,
    compute_value_sum_score,
)
from exjax.agents.planner.trajectory_diffusion import compute_plan_diffusion_loss
from exjax.agents.tldr import progress
from exjax.agents.waypoints import (
    build_adjacency_lists,
    compute_shortest_paths,
    select_farthest_points,
)
from exjax.diffusion.denoising import (
    VP_SCHEDULE,
    NoiseSchedule,
    add_noise,
    compute_alpha,
    compute_diffusion_bc_loss,
    compute_log_alpha,
    compute_sigma,
    convert_velocity_to_noise,
    denoising_error,
    make_antithetic_pairs,
)
from exjax.diffusion.sampler import sample_actions, solve
from exjax.learners.cep import cep_loss, compute_softmax_value, distillation_loss, guided
from exjax.learners.ddpg import (
    add_action_noise,
    compute_critic_loss,
    compute_ddpg_actor_loss,
    td_target,
)
from exjax.learners.diffusion.dipo import refine_actions
from exjax.learners.diffusion.dql import compute_dql_loss, compute_relative_value
from exjax.learners.diffusion.qsm import compute_qsm_loss
from exjax.learners.iql import compute_iql_critic_loss, compute_iql_value_loss, expectile_loss
from exjax.learners.offline import compute_weighted_bc_loss
from exjax.learners.qrl import (
    compute_qrl_critic_loss,
    compute_qrl_multiplier_loss,
    compute_qrl_value,
    compute_union_length,
)
from exjax.learners.sac import (
    compute_sac_actor_loss,
    compute_sac_target,
    compute_temperature_loss,
    sample_squashed_gaussian,
)
from exjax.learners.temporal_distance import (
    compute_dual_loss,
    compute_tldr_encoder_loss,
    spread_loss,
    step_slack,
)
from exjax.rewards.aps import compute_aps_loss, compute_aps_reward, compute_skill_alignment
from exjax.rewards.apt import compute_apt_loss
from exjax.rewards.becl import compute_becl_loss, compute_becl_reward
from exjax.rewards.cesd import (
    compute_cesd_cluster_loss,
    compute_cesd_reward,
    compute_sinkhorn_assignments,
)
from exjax.rewards.cic import compute_info_nce_loss
from exjax.rewards.diayn import compute_diayn_reward
from exjax.rewards.disagreement import compute_disagreement_loss, compute_disagreement_reward
from exjax.rewards.exdm import apply_exponential_transform, score_reward
from exjax.rewards.icm import compute_icm_loss, compute_icm_reward, compute_prediction_error
from exjax.rewards.knn import (
    compute_knn_distances,
    compute_kth_neighbor_reward,
    compute_particle_entropy,
)
from exjax.rewards.lbs import compute_lbs_loss
from exjax.rewards.lsd import compute_lsd_reward
from exjax.rewards.peac import compute_peac_reward
from exjax.rewards.rnd import compute_rnd_error
from exjax.rewards.skills import center_one_hot, compute_discriminator_loss, compute_log_likelihood
from exjax.rewards.smm import compute_smm_reward, compute_vae_loss, compute_vae_terms
from exjax.rewards.tldr import compute_tldr_reward, novelty
from exjax.sage.energy import compute_state_forward_errors
from exjax.sage.feasibility import compute_auroc
from exjax.sage.gate import choose, compute_keep_mask
from exjax.sage.jepa import (
    compute_covariance_loss,
    compute_jepa_loss,
    compute_norm_loss,
    compute_variance_loss,
    similarity_loss,
)
from exjax.sage.predictor import (
    compute_latent_dynamics_loss,
    mismatch_loss,
    rollout_loss,
    step_errors,
)

__all__ = [
    "VP_SCHEDULE",
    "NoiseSchedule",
    "add_action_noise",
    "add_noise",
    "apply_exponential_transform",
    "build_adjacency_lists",
    "center_one_hot",
    "cep_loss",
    "choose",
    "compute_alpha",
    "compute_aps_loss",
    "compute_aps_reward",
    "compute_apt_loss",
    "compute_auroc",
    "compute_becl_loss",
    "compute_becl_reward",
    "compute_cesd_cluster_loss",
    "compute_cesd_reward",
    "compute_covariance_loss",
    "compute_critic_loss",
    "compute_ddpg_actor_loss",
    "compute_diayn_reward",
    "compute_diffusion_bc_loss",
    "compute_disagreement_loss",
    "compute_disagreement_reward",
    "compute_discriminator_loss",
    "compute_dql_loss",
    "compute_dual_loss",
    "compute_goal_distance_score",
    "compute_icm_loss",
    "compute_icm_reward",
    "compute_info_nce_loss",
    "compute_iql_critic_loss",
    "compute_iql_value_loss",
    "compute_jepa_loss",
    "compute_keep_mask",
    "compute_knn_distances",
    "compute_kth_neighbor_reward",
    "compute_latent_dynamics_loss",
    "compute_lbs_loss",
    "compute_log_alpha",
    "compute_log_likelihood",
    "compute_lsd_reward",
    "compute_metra_encoder_loss",
    "compute_metra_reward",
    "compute_norm_loss",
    "compute_particle_entropy",
    "compute_peac_reward",
    "compute_plan_critic_loss",
    "compute_plan_diffusion_loss",
    "compute_prediction_error",
    "compute_qrl_critic_loss",
    "compute_qrl_multiplier_loss",
    "compute_qrl_value",
    "compute_qsm_loss",
    "compute_relative_value",
    "compute_revisit_penalty",
    "compute_rnd_error",
    "compute_sac_actor_loss",
    "compute_sac_target",
    "compute_shortest_paths",
    "compute_sigma",
    "compute_sinkhorn_assignments",
    "compute_skill_alignment",
    "compute_smm_reward",
    "compute_softmax_value",
    "compute_state_forward_errors",
    "compute_temperature_loss",
    "compute_tldr_encoder_loss",
    "compute_tldr_reward",
    "compute_union_length",
    "compute_vae_loss",
    "compute_vae_terms",
    "compute_value_scorer_loss",
    "compute_value_sum_score",
    "compute_variance_loss",
    "compute_weighted_bc_loss",
    "convert_velocity_to_noise",
    "denoising_error",
    "distillation_loss",
    "expectile_loss",
    "guided",
    "make_antithetic_pairs",
    "make_inverse_dynamics_condition",
    "mismatch_loss",
    "novelty",
    "progress",
    "refine_actions",
    "rollout_loss",
    "sample_actions",
    "sample_squashed_gaussian",
    "score_reward",
    "select_farthest_points",
    "similarity_loss",
    "solve",
    "spread_loss",
    "step_errors",
    "step_slack",
    "td_target",
]
