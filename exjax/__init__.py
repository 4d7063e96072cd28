"""Learning without rewards in JAX. Names load on first use, so importing exjax imports no JAX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from exjax import functional
    from exjax.analysis.report import report
    from exjax.commands.evaluate import evaluate
    from exjax.commands.export import export
    from exjax.commands.export_policy import export_policy
    from exjax.commands.rollout import rollout
    from exjax.commands.sweep import sweep
    from exjax.commands.train import run
    from exjax.envs.registry import make_env
    from exjax.errors import ExjaxError, InputError, RunError
    from exjax.runs.config.experiment import allow_code, make_agent
    from exjax.runs.config.loading import grid, load_config
    from exjax.runs.datasets import load_dataset
    from exjax.runs.loaded_run import load
    from exjax.runs.train_function import make_train
    from exjax.training.compiler_options import get_compiler_options

__version__ = "0.1.0"

__all__ = [
    "ExjaxError",
    "InputError",
    "RunError",
    "allow_code",
    "evaluate",
    "export",
    "export_policy",
    "functional",
    "get_compiler_options",
    "grid",
    "load",
    "load_config",
    "load_dataset",
    "make_agent",
    "make_env",
    "make_train",
    "report",
    "rollout",
    "run",
    "sweep",
]

_MODULES = {
    "ExjaxError": "errors",
    "InputError": "errors",
    "RunError": "errors",
    "allow_code": "runs.config.experiment",
    "evaluate": "commands.evaluate",
    "export": "commands.export",
    "export_policy": "commands.export_policy",
    "get_compiler_options": "training.compiler_options",
    "grid": "runs.config.loading",
    "load": "runs.loaded_run",
    "load_config": "runs.config.loading",
    "load_dataset": "runs.datasets",
    "make_agent": "runs.config.experiment",
    "make_env": "envs.registry",
    "make_train": "runs.train_function",
    "report": "analysis.report",
    "rollout": "commands.rollout",
    "run": "commands.train",
    "sweep": "commands.sweep",
}


def __getattr__(name: str) -> Any:
    if name == "functional":
        return importlib.import_module("exjax.functional")
    if name not in _MODULES:
        raise AttributeError(f"module 'exjax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"exjax.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
