"""ExDM for any environment with state observations. `docs/exdm.md` explains the settings."""

from ml_collections import ConfigDict

from exjax.runs.config.loading import load_config, select_variant, with_overrides

# The differences from `exdm_maze`.
GENERAL = {
    "log_every": 5000,
    "discount": 0.95,
    "terminal_value": "restart",
    "max_time_scale": 5,
    "slow_novelty": True,
    "inputs.wrap_angles": True,
    "inputs.scale_invariant": True,
    "inputs.clip": 20.0,
    "inputs.favour_slow": True,
    "inputs.adapt_frequencies": True,
    # Fine-tuning inherits these networks.
    "agent.actor_width": 128,
    "agent.critic_norm": True,
    "agent.actor_every": 2,
    "reward.exdm.action_score": True,
}


def get_config(variant: str = "tuned") -> ConfigDict:
    maze, urlb = load_config("exdm_maze"), load_config("exdm_urlb")
    general = GENERAL | {"reward.exdm.action_net": urlb.reward.exdm.action_net}
    task = {"env": maze.env, "steps": maze.steps, "snapshots": ()}
    return select_variant(
        variant,
        tuned=with_overrides(maze, general, "preset"),
        gpu=with_overrides(load_config("exdm_maze:gpu"), general, "preset"),
        paper=with_overrides(load_config("exdm_urlb:paper"), task, "preset"),
    )
