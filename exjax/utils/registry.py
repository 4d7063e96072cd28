"""The names that a config can select. It holds only strings, so listing them imports no JAX."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

CONFIGS = Path(__file__).parent.parent / "configs"
EXPERIMENTS = Path(__file__).parent.parent / "experiments"

METHODS = {
    "explore": "exjax.agents.explorer:Explorer",
    "finetune": "exjax.agents.finetuning.gaussian:FineTuner",
    "finetune_diffusion": "exjax.agents.finetuning.diffusion:DiffusionFineTuner",
    "tldr": "exjax.agents.tldr:TLDR",
    "metra": "exjax.agents.metra:METRA",
    "plan": "exjax.agents.planner.agent:Planner",
    "plan_to_goals": "exjax.agents.planner.goal_agent:GoalPlanner",
    "offline": "exjax.agents.offline_policy:OfflinePolicy",
}

LEARNERS = {"ddpg": "exjax.learners.ddpg:DDPG", "sac": "exjax.learners.sac:SAC"}
GOAL_LEARNERS = LEARNERS | {"qrl": "exjax.learners.qrl:QRL"}

DIFFUSION_LEARNERS = {
    "exdm": "exjax.learners.diffusion.cep_distillation:CEPDistillationLearner",
    "idql": "exjax.learners.diffusion.idql:IDQL",
    "dql": "exjax.learners.diffusion.dql:DQL",
    "qsm": "exjax.learners.diffusion.qsm:QSM",
    "dipo": "exjax.learners.diffusion.dipo:DIPO",
}

OFFLINE_LEARNERS = {
    "bc": "exjax.learners.offline:DiffusionBC",
    "iql": "exjax.learners.offline:AdvantageWeightedBC",
    "dql": DIFFUSION_LEARNERS["dql"],
    "idql": DIFFUSION_LEARNERS["idql"],
}

SCORERS = {
    "critic": "exjax.agents.planner.scorers:PlanCritic",
    "value": "exjax.agents.planner.scorers:ValueSumScorer",
    "distance": "exjax.agents.planner.distance_scorer:TemporalDistanceScorer",
}

REWARDS = {
    "exdm": "exjax.rewards.exdm:ExDM",
    "random": "exjax.rewards.random:ZeroReward",
    "icm": "exjax.rewards.icm:ICM",
    "rnd": "exjax.rewards.rnd:RND",
    "disagreement": "exjax.rewards.disagreement:Disagreement",
    "lbs": "exjax.rewards.lbs:LBS",
    "apt": "exjax.rewards.apt:APT",
    "re3": "exjax.rewards.re3:RE3",
    "mepol": "exjax.rewards.mepol:MEPOL",
    "diayn": "exjax.rewards.diayn:DIAYN",
    "smm": "exjax.rewards.smm:SMM",
    "aps": "exjax.rewards.aps:APS",
    "lsd": "exjax.rewards.lsd:LSD",
    "cic": "exjax.rewards.cic:CIC",
    "becl": "exjax.rewards.becl:BeCL",
    "cesd": "exjax.rewards.cesd:CeSD",
    "peac": "exjax.rewards.peac:PEAC",
}

#: The novelty scores that TLDR can maximize.
NOVELTIES = {"tldr": "exjax.rewards.tldr:TemporalNovelty"} | {
    name: REWARDS[name] for name in ("rnd", "apt", "disagreement")
}

#: The registered names for each config section.
OPTIONS = {
    "agent": {*LEARNERS, *DIFFUSION_LEARNERS, *OFFLINE_LEARNERS},
    "goal_agent": {*GOAL_LEARNERS},
    "reward": {*REWARDS, *NOVELTIES},
    "scorer": {*SCORERS},
}


class EnvFamilySpec(NamedTuple):
    """The environments named `family:name`. `builder` is the import path of their factory."""

    builder: str
    names: Sequence[str]  # A name in angle brackets is a placeholder for any name.
    extra: str = ""
    packages: Sequence[str] = ()  # The packages of `extra` that the family requires.

    @property
    def open_ended(self) -> bool:
        return self.names[-1].startswith("<")


_MAZES = [f"square_{name}" for name in ("a", "b", "c", "d", "tree", "bottleneck", "large")]
_DMC_TASKS = {
    "walker": ["stand", "walk", "run", "flip"],
    "quadruped": ["stand", "walk", "run", "jump", "escape"],
    "jaco": ["reach_top_left", "reach_top_right", "reach_bottom_left", "reach_bottom_right"],
    "hopper": ["hop", "hop_backward", "flip", "flip_backward"],
    "humanoid": ["run"],
    "walker_mass": ["", "stand", "walk", "run", "flip"],
    "quadruped_mass": ["", "stand", "walk", "run", "jump"],
}
_DMC = [f"{domain}_{task}".rstrip("_") for domain, tasks in _DMC_TASKS.items() for task in tasks]
_D4RL = ["halfcheetah", "hopper", "walker2d", "antmaze-medium", "antmaze-large"]
_D4RL += ["maze2d-umaze", "maze2d-medium", "maze2d-large", "kitchen-partial", "kitchen-mixed"]
_GYM_MODELS = "mujoco", ("mujoco", "gymnasium")

ENVIRONMENTS = {
    "maze": EnvFamilySpec("exjax.envs.maze.thin_wall_maze:make", [*_MAZES, "<path/to/maze.txt>"]),
    "pointmaze": EnvFamilySpec("exjax.envs.maze.pointmaze:make", ["large", "ultra"]),
    "dmc": EnvFamilySpec("exjax.envs.physics.dmc:make", _DMC, "dmc", ("mujoco", "dm_control")),
    "gym": EnvFamilySpec(
        "exjax.envs.physics.factories:make_gym", ["ant", "halfcheetah"], *_GYM_MODELS
    ),
    "antmaze": EnvFamilySpec(
        "exjax.envs.physics.factories:make_antmaze", ["large", "ultra"], *_GYM_MODELS
    ),
    "d4rl": EnvFamilySpec("exjax.envs.registry:make_d4rl_env", _D4RL),
    "pixels": EnvFamilySpec(
        "exjax.envs.registry:make_pixel_env", ["quadruped", "kitchen", "<family:name>"]
    ),
    "mujoco": EnvFamilySpec(
        "exjax.envs.physics.mjcf:make_model_env", ["<path/to/model.xml>"], "mujoco", ["mujoco"]
    ),
    "brax": EnvFamilySpec("exjax.envs.adapters.brax:BraxEnv", ["<name>"], "brax", ["brax"]),
    "gymnasium": EnvFamilySpec(
        "exjax.envs.adapters.gymnasium:GymnasiumEnv", ["<id>"], "gymnasium", ["gymnasium"]
    ),
    "none": EnvFamilySpec("exjax.envs.spec_only:SpecOnlyEnv", ["<observations>x<actions>"]),
}


def list_environment_names() -> list[str]:
    return [f"{prefix}:{name}" for prefix, family in ENVIRONMENTS.items() for name in family.names]


def list_python_files(directory: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted(directory.glob("[!_]*.py"))}
