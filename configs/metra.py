"""METRA, on the backbone of `tldr`."""

from ml_collections import ConfigDict

from exjax.runs.config.loading import convert_to_dict, load_config, select_variant

BACKBONE = (
    *("env", "seeds", "steps", "log_every", "eval_every", "eval_episodes", "num_envs"),
    *("updates_per_step", "warmup", "warmup_actions", "batch_size", "discount", "inputs", "agent"),
    *("capacity", "precision"),
)

# Keys unset here and in `tldr:paper` keep their defaults, the values in the authors' code.
PAPER = {"steps": 62_400_000, "warmup": 10_000, "agent": {"name": "sac", "critic_norm": False}}
TUNED = {
    "encoder": {
        "width": 128,
        "output_scale": 10.0,
        "learning_rate": 1e-3,
        "multiplier_learning_rate": 1e-3,
    }
}


def get_config(variant: str = "tuned") -> ConfigDict:
    tldr = convert_to_dict(load_config(f"tldr:{variant}"))
    shared = {"method": "metra"} | {key: tldr[key] for key in BACKBONE if key in tldr}
    return select_variant(variant, tuned=shared | TUNED, gpu=shared | TUNED, paper=shared | PAPER)
