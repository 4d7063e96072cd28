"""The page "Your own environment" runs as written, at small sizes."""

import re
import shlex

import pytest
from helpers import ROOT

from exjax.cli import main

PAGE = (ROOT / "docs" / "your-own-environment.md").read_text()
#: A block after "`name`:" is that file's content.
BLOCK_PATTERN = re.compile(r"(?:`(\w+\.\w+)`:\n\n)?```(\w+)\n(.*?)```", re.S)


@pytest.mark.slow
def test_every_example_runs(tmp_path, monkeypatch):
    pytest.importorskip("mujoco")
    monkeypatch.chdir(tmp_path)
    for file_name, language, text in BLOCK_PATTERN.findall(PAGE):
        if file_name:
            (tmp_path / file_name).write_text(text)
        elif language == "python":
            exec(text, {})
        else:
            for command in text.replace("\\\n", " ").splitlines():
                arguments = shlex.split(re.sub(r"--config\.steps=\d+", "", command))[1:]
                if arguments[0] == "run":
                    arguments += ["--config.steps=1600", "--config.eval_episodes=2"]
                assert main(arguments) == 0, command
    for path in ("runs/car/figures/visits.png", "runs/cart_task", "glider.h5", "car.jaxexport"):
        assert (tmp_path / path).exists()
