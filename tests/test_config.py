import jax
import pytest
from helpers import slow

import exjax
from exjax.cli import main
from exjax.learners.sac import SAC
from exjax.runs.config.experiment import build_experiment
from exjax.runs.config.loading import with_overrides
from exjax.utils import registry


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("exdm_mace", "did you mean 'exdm_maze'?"),
        ("exdm_maze:papr", "did you mean 'paper'?"),
        ("missing.py", "no such file"),
        ("exdm_maze --config.step=10", "did you mean 'steps'?"),
        ("exdm_maze --config.agent.learnig_rate=1", "did you mean 'agent.learning_rate'?"),
        ("exdm_maze --config.reward.shared.widht=8", "did you mean 'reward.shared.width'?"),
        ("exdm_maze --config.reward.name=exdn", "did you mean 'exdm'?"),
        ("exdm_maze --config.env=maze:square_larg", "did you mean 'square_large'?"),
        ("exdm_maze --config.env=square_large", "did you mean 'maze:square_large'?"),
        ("exdm_maze --config.env=maze:no/such.txt", "No such file"),
        ("exdm_maze --config.steps=many", "steps='many': it should be a valid integer"),
        ("exdm_maze --config.steps=true", "valid integer"),
        ("exdm_maze --config.steps=-10", "greater than or equal to 1"),
        ("exdm_maze --config.steps=3e9", "less than 2147483648"),
        ("exdm_maze --config.steps=1005", "multiple of num_envs=10"),
        ("exdm_maze --config.steps", "needs a value"),
        ("exdm_maze --config.steps.x=1", "has no settings inside it"),
        ("exdm_maze --config.seeds=()", "at least 1 item"),
        ("exdm_maze --config.seeds=1,1", "repeated"),
        ("exdm_maze --config.discount=1.5", "less than 1"),
        ("exdm_maze --config.agent.noise=1e999", "finite"),
        ("exdm_maze --config.reward=rnd", "group of settings"),
        ("exdm_maze --config.reward.draws=3", "must be even"),
        ("exdm_maze --config.reward.noising.t_min=0.9", "above t_max"),
        ("exdm_maze --config.reward.name=rnd --config.reward.draws=4", "unknown setting"),
        ("exdm_maze --config.reward.exdm.draws=4 --config.reward.name=rnd", "no effect"),
        ("exdm_maze --config.reward.name=peac", "several bodies"),
        ("exdm_maze --config.reward.name=apt --config.batch_size=8", "must exceed"),
        ("exdm_maze --config.bin_size=1e-5", "limit of"),
        ("exdm_maze --config.agent.critic_width=1000000", "GiB of memory"),
        ("exdm_maze --config.batch_size=1000000000", "GiB of memory"),
    ],
)
def test_invalid_argument_prints_one_error_line_before_compilation(
    arguments, message, tmp_path, capsys, caplog
):
    with jax.log_compiles():
        status = main(["run", "--workdir", str(tmp_path / "run"), *arguments.split()])
    (line,) = (text for text in capsys.readouterr().err.splitlines() if "jax._src" not in text)
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert message in line
    assert "Compiling" not in caplog.text


CONFIG_NAMES = list(registry.list_python_files(registry.CONFIGS))
ONLINE_CONFIGS = (
    "exdm",
    "exdm_maze",
    "exdm_urlb",
    "finetune",
    "finetune_diffusion",
    "tldr",
    "metra",
)
SAGE_VARIANTS = ("sage:locomotion", "sage:paper_antmaze", "sage:paper_locomotion")
BUILTIN_CONFIGS = [
    *CONFIG_NAMES,
    *(f"{name}:paper" for name in CONFIG_NAMES if name != "goal_planner"),
]
BUILTIN_CONFIGS += [*(f"{name}:gpu" for name in ONLINE_CONFIGS), *map(slow, SAGE_VARIANTS)]
BUILTIN_CONFIGS += [
    slow(f"{m}_pixels:{v}kitchen") for m in ("tldr", "metra") for v in ("", "paper_")
]


@pytest.mark.parametrize("name", BUILTIN_CONFIGS)
def test_builtin_config_builds_and_resolution_is_idempotent(name, tmp_path):
    config, planned, variant = exjax.load_config(name), {}, "".join(name.partition(":")[1:])
    if "pretrained" in config:
        config.pretrained, planned = tmp_path, {tmp_path: build_experiment("exdm_urlb" + variant)}
    if "dataset" in config and "maze2d" not in str(config.env):
        config.dataset, planned = tmp_path, {tmp_path: build_experiment("exdm_maze")}
    experiment = build_experiment(config, planned)
    assert {leaf.weak_type for leaf in jax.tree.leaves(experiment.shapes)} == {False}
    assert build_experiment(experiment.config, planned).agent == experiment.agent


def test_tuned_configs_accept_sac(tmp_path):
    for name in ("exdm_maze", "exdm_urlb", "finetune"):
        experiment = build_experiment(
            with_overrides(exjax.load_config(name), {"agent.name": "sac"})
        )
        assert type(experiment.agent.learner) is SAC
    pretrained = build_experiment(
        with_overrides(exjax.load_config("exdm_urlb"), {"agent.name": "sac"})
    )
    config = with_overrides(exjax.load_config("finetune"), {"pretrained": tmp_path})
    assert type(build_experiment(config, {tmp_path: pretrained}).agent.learner) is SAC


def test_user_config_file_extends_builtin_config(tmp_path):
    (path := tmp_path / "mine.py").write_text(
        "import exjax\n"
        "def get_config():\n"
        "    config = exjax.load_config('exdm_maze')\n"
        "    config.seeds, config.steps, config.reward.draws = [3, 4], 2e3, 4\n"
        "    config.reward.state_net = {'width': 32}\n"
        "    return config\n",
        encoding="utf-8-sig",
        newline="\r\n",
    )
    experiment = build_experiment(path)
    assert (experiment.run_config.seeds, experiment.run_config.steps) == ((3, 4), 2000)
    reward = experiment.agent.reward
    assert (reward.draws, reward.state_net.width, reward.state_net.blocks) == (4, 32, 2)


def test_syntax_error_in_config_file_reports_file_and_line(tmp_path):
    (path := tmp_path / "broken.py").write_text("def get_config(:\n")
    with pytest.raises(exjax.InputError, match=r"broken\.py: SyntaxError.*line 1"):
        exjax.load_config(path)
