"""METRA from 64×64 frames, on the backbone of `tldr_pixels` and with its variants."""

from ml_collections import ConfigDict

from exjax.runs.config.loading import convert_to_dict, load_config
from exjax.runs.config.validation import merge_configs

BACKBONE = (
    *("env", "steps", "log_every", "eval_every", "capacity", "updates_per_step", "batch_size"),
    *("inputs", "cnn"),
)

# Overrides of `metra:paper`.
TUNED = {
    "warmup": 8000,
    "encoder": {"width": 128, "output_scale": 10.0, "multiplier_learning_rate": 1e-3},
}
KITCHEN = {"skill_space": "one_hot", "encoder": {"size": 24}}
VARIANTS = {
    "tuned": TUNED,
    "kitchen": merge_configs(TUNED, KITCHEN),
    "paper": {"steps": 3_120_000},
    "paper_kitchen": KITCHEN | {"steps": 1_700_000, "agent": {"learns_temperature": False}},
}


def get_config(variant: str = "tuned") -> ConfigDict:
    tldr = convert_to_dict(load_config(f"tldr_pixels:{variant}"))
    shared = {key: tldr[key] for key in (*BACKBONE, "agent") if key in tldr}
    return ConfigDict(
        merge_configs(
            merge_configs(convert_to_dict(load_config("metra:paper")), shared), VARIANTS[variant]
        )
    )
