"""Fine-tuning the diffusion policy of the ExDM run in `pretrained`.

`agent.name` picks the method: `exdm`, `idql`, `dql`, `qsm` or `dipo`.
"""

from ml_collections import ConfigDict

from exjax.runs.config.loading import load_config, select_variant

TASK = {
    "method": "finetune_diffusion",
    "env": "dmc:walker_walk",
    "pretrained": None,
    "seeds": (0,),
    "steps": 100_000,
    "capacity": 100_000,
    "log_every": 10_000,
    "eval_every": 10_000,
    "batch_size": 256,
    "warmup_actions": "policy",
}

# Unset keys keep their defaults, which are the values in the authors' code.
PAPER = {"num_envs": 1, "updates_per_step": 1, "eval_episodes": 5, "agent": {"name": "exdm"}}

TUNED = {
    "pretraining_replay": True,
    "num_envs": 10,
    "updates_per_step": 0.3,
    "discount": 0.98,
    "recency": 2.0,
    "finished_only": False,
    "task_reward": {"scaling": "center"},
    "agent": {
        "name": "exdm",
        "shared": {
            "critic": {
                "heads": 1,
                "use_layer_norm": True,
                "expectile": 0.7,
                "learning_rate": 5e-4,
                "target_rate": 0.02,
            },
            "learning_rate": 1e-3,
            "sampler_steps": 9,
            "policy_every": 2,
        },
        "idql": {"candidates": 32},
        "dql": {"q_weight": 100.0},
        "exdm": {
            "beta": 0.3,
            "support_size": 8,
            "noising": {"t_min": 0.05, "spacing": "log"},
            "energy_net": {
                "width": 128,
                "layers": 3,
                "time_width": 0,
                "scale_action_by_alpha": True,
            },
            "energy_learning_rate": 1e-3,
            "energy_states": 128,
            "guidance_scale": 4.0,
            "distil_on": "replayed",
        },
    },
}


#: What `gpu` takes from `finetune:gpu`.
GPU = (
    *("steps", "capacity", "log_every", "eval_every"),
    *("num_envs", "updates_per_step", "batch_size", "precision"),
)


def get_config(variant: str = "tuned") -> ConfigDict:
    gaussian = load_config("finetune:gpu")
    gpu = TASK | TUNED | {key: gaussian[key] for key in GPU}
    return select_variant(variant, tuned=TASK | TUNED, gpu=gpu, paper=TASK | PAPER)
