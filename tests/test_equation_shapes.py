"""The equations of rewards, SAGE and the planner reject shapes that would otherwise broadcast."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from exjax.agents.planner import distance_scorer, scorers, trajectory_diffusion
from exjax.diffusion.denoising import denoising_error
from exjax.rewards import aps, apt, cesd, cic, diayn, exdm, icm, lbs, lsd, peac, smm
from exjax.sage import jepa, predictor

VECTOR, COLUMN, MATRIX, WINDOWS = np.ones(4), np.ones((4, 1)), np.ones((4, 3)), np.ones((4, 3, 3))


def predict_input(x, _):
    return x


#: A function, valid arguments, and the index and value of one argument with a wrong shape.
CASES = [
    (aps.compute_aps_loss, [MATRIX, MATRIX], 1, COLUMN),
    (aps.compute_aps_reward, [MATRIX, MATRIX, MATRIX], 0, MATRIX[:1]),
    (apt.compute_apt_loss, [MATRIX] * 4, 3, COLUMN),
    (cesd.compute_cesd_cluster_loss, [MATRIX, MATRIX, 2], 1, COLUMN),
    (cesd.compute_cesd_reward, [MATRIX] * 4, 3, COLUMN),
    (cic.compute_info_nce_loss, [MATRIX, MATRIX, 0.5], 1, MATRIX[:1]),
    (diayn.compute_diayn_reward, [MATRIX, MATRIX], 1, COLUMN),
    (exdm.score_reward, [predict_input, MATRIX, VECTOR[None], MATRIX[None]], 3, COLUMN[None]),
    (icm.compute_icm_reward, [MATRIX, MATRIX], 0, COLUMN),
    (lbs.compute_lbs_loss, [*[MATRIX] * 4, VECTOR], 4, COLUMN),
    (lsd.compute_lsd_reward, [MATRIX] * 3, 0, COLUMN),
    (peac.compute_peac_reward, [MATRIX, MATRIX], 1, COLUMN),
    (smm.compute_smm_reward, [MATRIX] * 3, 0, VECTOR),
    (denoising_error, [predict_input, MATRIX, VECTOR, MATRIX], 0, lambda x, t: x[:, :1]),
    (jepa.compute_jepa_loss, [MATRIX[None], MATRIX], 0, MATRIX.T[None]),
    (predictor.step_errors, [predict_input, WINDOWS, WINDOWS[:, :2]], 0, lambda z, a: z[..., :1]),
    (predictor.rollout_loss, [predict_input, WINDOWS, WINDOWS[:, :2], 2], 3, 3),
    (
        trajectory_diffusion.compute_plan_diffusion_loss,
        [predict_input, MATRIX, VECTOR, VECTOR, MATRIX],
        2,
        COLUMN,
    ),
    (scorers.compute_plan_critic_loss, [lambda x: x[:, 0, 0], WINDOWS, VECTOR], 2, COLUMN),
    (scorers.compute_value_scorer_loss, [VECTOR, VECTOR, 0.5], 0, COLUMN),
    (distance_scorer.compute_goal_distance_score, [WINDOWS, MATRIX[0], MATRIX, 2], 1, COLUMN[0]),
]


@pytest.mark.parametrize(
    ("function", "arguments", "index", "invalid_argument"),
    CASES,
    ids=[case[0].__name__ for case in CASES],
)
def test_equation_rejects_mismatched_shape(function, arguments, index, invalid_argument):
    def trace_function(arguments):
        arguments = [jnp.array(x) if isinstance(x, np.ndarray) else x for x in arguments]
        jax.eval_shape(lambda: function(*arguments))

    trace_function(arguments)
    with pytest.raises(AssertionError, match="Chex"):
        trace_function([*arguments[:index], invalid_argument, *arguments[index + 1 :]])
