"""A step of diffusion fine-tuning, beside the redraw of the support that it avoids."""

from collections.abc import Iterator

import jax
from timing import Measurement, TrainingHarness, make_finetuning_experiment, time_interleaved

from exjax.utils.prng import make_key

STEPS = 5


def run_benchmark() -> Iterator[Measurement]:
    experiment = make_finetuning_experiment(
        "exdm_urlb:paper", "finetune_diffusion:paper", warmup=32
    )
    training, agent, key = TrainingHarness(experiment), experiment.agent, make_key(0)

    obs, support = (
        agent.sample(training.state.buffer, key).obs,
        jax.jit(agent.learner.sample_support),
    )
    calls = {
        "step": lambda: training.run_iterations(STEPS),
        "redraw": lambda: jax.block_until_ready(support(training.state.agent.learner, obs, key)),
    }
    seconds = time_interleaved(calls, rounds=3)
    step, redraw = seconds["step"] / STEPS, seconds["redraw"]
    yield Measurement("A step of finetune_diffusion:paper", step, "a redraw", redraw)
