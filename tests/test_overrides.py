"""Override precedence, and errors for settings that have no effect."""

import copy
import json
import pickle

import pytest
import yaml
from helpers import ROOT
from ml_collections import ConfigDict

import exjax
from exjax.runs.config.experiment import build_experiment
from exjax.runs.config.loading import flatten_config, parse_value, with_overrides

STORED = ROOT / "tests" / "stored"
KEY_TEMPLATES = ["reward.{}", "reward.exdm.{}", "reward.shared.{}"]


def parse_overrides(arguments):
    pairs = (argument.split("=", 1) for argument in arguments.split())
    return {key: parse_value(text) for key, text in pairs}


def resolve_config(config, arguments=""):
    base = exjax.load_config(config) if isinstance(config, str) else config
    return flatten_config(build_experiment(with_overrides(base, parse_overrides(arguments))).config)


def write_config_file(directory, body):
    path = directory / "config.py"
    path.write_text(
        "import exjax\n"
        f"def get_config():\n    config = exjax.load_config('exdm_maze')\n    {body}\n"
        "    return config\n"
    )
    return str(path)


@pytest.mark.parametrize("first", KEY_TEMPLATES)
@pytest.mark.parametrize("second", KEY_TEMPLATES)
@pytest.mark.parametrize("setting", ["learning_rate", "noising.t_max"])
def test_later_override_has_precedence_for_every_key_form(first, second, setting):
    config = with_overrides(exjax.load_config("exdm_maze"), {first.format(setting): 0.25})
    assert resolve_config(config)[f"reward.{setting}"] == 0.25
    config = with_overrides(config, {second.format(setting): 0.5})
    assert resolve_config(config)[f"reward.{setting}"] == 0.5
    assert resolve_config(json.loads(json.dumps(config)))[f"reward.{setting}"] == 0.5


@pytest.mark.parametrize("key_template", KEY_TEMPLATES)
def test_override_has_precedence_over_stored_config(key_template):
    arguments = f"{key_template.format('learning_rate')}=0.5 agent.ddpg.learning_rate=0.25"
    resolved = resolve_config(str(STORED / "format_1" / "config.json"), arguments)
    assert (resolved["reward.learning_rate"], resolved["agent.learning_rate"]) == (0.5, 0.25)


def test_section_override_has_precedence_over_shared_override():
    resolved = resolve_config("exdm_maze", "reward.shared.scale=2 reward.exdm.scale=3")
    assert resolved["reward.scale"] == 3


def test_section_override_leaves_other_options_unchanged():
    config = with_overrides(exjax.load_config("exdm_maze"), {"agent.ddpg.learning_rate": 0.5})
    assert resolve_config(config, "agent.name=sac")["agent.learning_rate"] == 1e-3


@pytest.mark.parametrize(
    "convert",
    [
        lambda config: config,
        copy.deepcopy,
        ConfigDict,
        lambda config: config.to_dict(),
        lambda config: config.copy_and_resolve_references(),
        lambda config: pickle.loads(pickle.dumps(config.to_dict())),
    ],
)
def test_assignment_has_precedence_before_and_after_copy(convert):
    config = exjax.load_config("exdm_maze")
    config.reward.shared.learning_rate = 1e-3  # The value that `shared` already has.
    config = convert(config)
    config["agent"]["ddpg"]["learning_rate"] = 0.5
    resolved = flatten_config(build_experiment(config).config)
    assert (resolved["reward.learning_rate"], resolved["agent.learning_rate"]) == (1e-3, 0.5)


def test_group_copied_from_another_config_has_precedence():
    config, source = exjax.load_config("exdm_maze"), exjax.load_config("exdm_urlb")
    config.agent.ddpg = source.agent.ddpg
    config.reward.shared = source.reward.shared
    resolved = flatten_config(build_experiment(config).config)
    assert (resolved["agent.noise"], resolved["reward.learning_rate"]) == (0.3, 1e-3)


def test_assigned_group_remains_mutable():
    config = exjax.load_config("exdm_maze")
    config.agent.ddpg = section = ConfigDict()
    section.learning_rate = 0.5
    assert build_experiment(config).agent.learner.learning_rate == 0.5


def test_loaded_config_serializes_as_plain_yaml():
    config = exjax.load_config("exdm_maze")
    assert yaml.safe_load(yaml.safe_dump(config.to_dict()))["agent"]["name"] == "ddpg"
    assert "Tracked" not in str(config)


def test_precedence_is_command_line_then_config_file_then_base(tmp_path):
    path = write_config_file(tmp_path, "config.agent.ddpg.learning_rate = 0.5")
    assert resolve_config(path)["agent.learning_rate"] == 0.5
    assert resolve_config(path, "agent.shared.learning_rate=0.25")["agent.learning_rate"] == 0.25


def test_grid_over_section_key_gives_distinct_configs():
    runs = exjax.grid("exdm_maze", {"agent.ddpg.learning_rate": [0.25, 0.5]})
    assert [build_experiment(run).agent.learner.learning_rate for run in runs.values()] == [
        0.25,
        0.5,
    ]


def test_grid_accepts_fixed_value_that_some_points_do_not_read():
    axes = {"reward.name": ["exdm", "rnd", "random"]}
    runs = exjax.grid("exdm_maze", axes, **{"reward.shared.width": 8, "discount": 0.5})
    widths = [build_experiment(run).config["reward"].get("width") for run in runs.values()]
    assert widths == [None, 8, None]


@pytest.mark.parametrize(
    ("name", "arguments", "reason"),
    [
        ("exdm_maze", "inputs.fast_feature_weight=0.5", "only the method tldr"),
        ("metra", "inputs.fast_feature_weight=0.0", "only the method tldr"),
        ("tldr", "cnn.activation=elu", "not images"),
        ("tldr", "goal_discount=0.5 goal_agent.name=qrl", "'qrl'"),
        ("tldr", "agent.target_entropy=-1 agent.learns_temperature=false", "is false"),
        ("exdm_maze", "reward.action_net.width=8", "reward.action_score is false"),
        ("exdm_maze", "agent.ddpg.noise=0.1 reward.name=random", "does not learn"),
        ("exdm_maze", "agent.ddpg.noise=0.1 agent.noise=0.2", "also set, to 0.2"),
        (
            "exdm_maze:paper",
            "reward.exponent_scale=3",
            "reward.reward_transform is not 'exponential'",
        ),
        ("exdm_maze:paper", "inputs.frequency_scale=3", "inputs.frequencies is 0"),
        ("finetune", "agent.sac.temperature=1 env=helpers:StepCounterEnv", "agent.name is 'ddpg'"),
        ("finetune", "scratch.agent.learning_rate=1 env=helpers:StepCounterEnv", "also set"),
        ("offline", "discount=0.5 agent.name=bc", "no critic"),
        ("sage", "gate.keep=0.5 gate.on=false", "gate.on is false"),
    ],
)
def test_unread_override_is_rejected(name, arguments, reason):
    key = arguments.partition("=")[0]
    with pytest.raises(exjax.InputError, match=f"{key} would have no effect, since .*{reason}"):
        resolve_config(name, arguments)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("config.reward.rnd = {'widht': 8}", "did you mean 'reward.rnd.width'"),
        ("config.reward.rnd = {'width': 0}", "reward.rnd.width=0"),
        ("config.reward.shared.neighbours = -1", "reward.shared.neighbours=-1"),
        ("config.inputs.fast_feature_weight = 0.5", "no effect"),
        ("config.agent.noise, config.agent.ddpg.noise = 0.1, 0.2", "set only one"),
        (
            "config = {'env': 'maze:square_a', 'steps': 10, 'agent': {'name': 'ddpg'}, "
            "'reward': {'name': 'rnd'}, 'inputs': {'fast_feature_weight': 0.5}}",
            "no effect",
        ),
    ],
)
def test_unread_setting_in_config_file_is_rejected(tmp_path, statement, message):
    with pytest.raises(exjax.InputError, match=message):
        build_experiment(write_config_file(tmp_path, statement))


def test_config_file_setting_may_be_disabled_by_later_override(tmp_path):
    statement = "config.reward.shared.width, config.reward.exponent_scale = 8, 3"
    path = write_config_file(tmp_path, statement)
    assert resolve_config(path)["reward.exponent_scale"] == 3
    assert (
        resolve_config(path, "reward.reward_transform=linear")["reward.reward_transform"]
        == "linear"
    )


def test_stored_config_with_unread_setting_is_accepted(tmp_path):
    record = json.loads((STORED / "format_1" / "config.json").read_text())
    record["inputs"]["fast_weight"] = 0.5
    (path := tmp_path / "config.json").write_text(json.dumps(record))
    assert build_experiment(build_experiment(path).config).agent.inputs.fast_feature_weight == 0.5


@pytest.mark.parametrize("text", ["2024", "1e3", "007", "1_0", "0.10", "true", "1,2", "[1]", "{}"])
def test_string_setting_keeps_command_line_text(text):
    resolved = resolve_config("exdm_maze", f"label={text} steps=1e3 seeds=3")
    assert (resolved["label"], resolved["steps"], resolved["seeds"]) == (text, 1000, (3,))
