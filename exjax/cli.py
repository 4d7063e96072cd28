"""The `exjax` command. JAX is imported only by the commands that need it."""

import argparse
import math
import re
import statistics
import sys
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from shlex import quote
from typing import Any, NoReturn

import exjax
from exjax.errors import (
    ExjaxError,
    InputError,
    TrainingInterrupted,
    format_error,
    make_unknown_name_error,
)
from exjax.utils import registry

DISTRIBUTED_FORMAT = "HOST:PORT,COUNT,INDEX"
OVERRIDE_PREFIX = "--config."
OVERRIDE_HELP = "Any setting can be given as --config.KEY=VALUE, such as --config.seeds=0,1,2."
XLA_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|Out of memory")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments, overrides = _split_overrides(sys.argv[1:] if argv is None else argv)
        options = vars(_build_parser().parse_args(arguments))
        if options.pop("takes_overrides", False):
            options["overrides"] = overrides
        elif overrides:
            raise InputError(f"this command takes no {OVERRIDE_PREFIX}KEY settings")
        if (cluster := options.pop("distributed", None)) is not None:
            _join_processes(**cluster)
        options.pop("command")(**options)
    except KeyboardInterrupt as interrupt:
        print(f"exjax: {str(interrupt) or 'interrupted'}", file=sys.stderr)
        return 128 + (interrupt.signal if isinstance(interrupt, TrainingInterrupted) else 2)
    except BrokenPipeError:  # For example, the output is piped to `head`.
        return 1
    except (ExjaxError, OSError) as error:
        print("exjax: error:", *str(error).splitlines(), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or XLA_OUT_OF_MEMORY.search(str(error))):
            raise
        advice = "lower batch_size, capacity, eval_episodes or group_size"
        print(
            f"exjax: error: out of memory ({format_error(error):.200}); {advice}", file=sys.stderr
        )
        return 1
    return 0


def _handle_run(config: str, workdir: str, quiet: bool, overrides: dict[str, str]) -> None:
    from exjax.runs.config.loading import with_overrides

    settings = with_overrides(exjax.load_config(config), _parse_values(overrides))
    _print_summary(exjax.run(settings, workdir, progress=not quiet))
    figure_directory = Path(workdir).expanduser() / "figures"
    heatmap_path = figure_directory / "visits.png"
    print(f"heat map: {heatmap_path}" if heatmap_path.exists() else f"figures: {figure_directory}")


def _handle_config(config: str, overrides: dict[str, str]) -> None:
    from exjax.runs.config.descriptions import format_config
    from exjax.runs.config.loading import with_overrides

    print(format_config(with_overrides(exjax.load_config(config), _parse_values(overrides))))


def _join_processes(**cluster: Any) -> None:
    from exjax.runs.distributed import initialize_distributed

    try:
        initialize_distributed(**cluster)
    except ValueError as error:
        raise InputError(f"--distributed: {error} Give it as {DISTRIBUTED_FORMAT}.") from error


def _handle_sweep(
    quiet: bool, overrides: dict[str, str], slurm: list[tuple[str, str]] | None, **options: Any
) -> None:
    options["slurm"] = None if slurm is None else _parse_values(dict(slurm))
    entries = exjax.sweep(overrides=_parse_values(overrides), progress=not quiet, **options)
    if not options["dry_run"]:
        print(
            f"{len(entries)} runs finished; for tables, run: exjax report",
            quote(options["workdir"]),
        )


def _handle_eval(overrides: dict[str, str], **options: Any) -> None:
    _print_summary(exjax.evaluate(overrides=_parse_values(overrides), **options))
    if options["video"]:
        print(f"video: {options['video']}")


def _handle_report(directories: list[str], out: str | None) -> None:
    report = exjax.report(*directories, out=out)
    print(report.text, f"report: {report.output_directory}", sep="\n")


def _handle_export(overrides: dict[str, str], **options: Any) -> None:
    for key in sorted(overrides.keys() - {"reward_function"}):
        raise make_unknown_name_error("setting for export:", key, ["reward_function"])
    options |= overrides
    print(f"wrote {exjax.export(**options):,} steps to {options['out']}")


def _handle_export_policy(**options: Any) -> None:
    print(f"wrote {options['out']} ({exjax.export_policy(**options)})")


def _handle_rollout(overrides: dict[str, str], **options: Any) -> None:
    row_count = exjax.rollout(overrides=_parse_values(overrides), **options)
    print(f"wrote {row_count:,} steps to {options['out']}")


def _handle_allow(workdir: str) -> None:
    locations = exjax.allow_code(workdir)
    print(f"allowed: {', '.join(locations)}" if locations else f"{workdir} names no user code")


def _handle_list() -> None:
    config_names = registry.list_python_files(registry.CONFIGS)
    sections: dict[str, Iterable[str]] = {
        "configs (add :paper for the authors' settings; some have :gpu)": config_names,
        "experiments (exjax sweep)": registry.list_python_files(registry.EXPERIMENTS),
        "exploration methods (reward.name)": registry.REWARDS,
        "learners (agent.name)": registry.LEARNERS,
        "novelty rewards (reward.name in tldr)": registry.NOVELTIES,
        "goal learners (goal_agent.name in tldr)": registry.GOAL_LEARNERS,
        "diffusion learners (agent.name in finetune_diffusion)": registry.DIFFUSION_LEARNERS,
        "offline learners (agent.name in offline)": registry.OFFLINE_LEARNERS,
        "plan scorers (scorer.name in sage)": registry.SCORERS,
        "environments (env)": registry.list_environment_names(),
    }
    for title, names in sections.items():
        lines = textwrap.wrap("  ".join(names), 96, break_on_hyphens=False)
        print(f"{title}:", *lines, sep="\n  ")


def _print_summary(summary: dict[str, Any]) -> None:
    for name, values in summary["metrics"].items():
        values = [math.nan if value is None else value for value in values]
        per_seed = ", ".join(
            f"seed {s}: {v:.3f}" for s, v in zip(summary["seeds"], values, strict=True)
        )
        print(
            f"{name}: {statistics.fmean(values):.3f}"
            + (f" ({per_seed})" if len(values) > 1 else "")
        )


def _parse_values(overrides: dict[str, str]) -> dict[str, Any]:
    from exjax.runs.config.loading import parse_value

    return {key: parse_value(text) for key, text in overrides.items()}


def _parse_point(text: str) -> list[float]:
    return [float(number) for number in text.split(",")]


def _parse_option(text: str) -> tuple[str, str]:
    key, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, value


def _parse_distributed(text: str) -> dict[str, Any]:
    if not (match := re.fullmatch(r"(.+:\d+),(\d+),(\d+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not {DISTRIBUTED_FORMAT}")
    address, count, index = match.groups()
    return {"coordinator_address": address, "num_processes": int(count), "process_id": int(index)}


def _split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    arguments, overrides, tokens = [], {}, iter(argv)
    for token in tokens:
        if not token.startswith(OVERRIDE_PREFIX):
            arguments.append(token)
            continue
        key, separator, value = token.removeprefix(OVERRIDE_PREFIX).partition("=")
        if not separator and (value := next(tokens, "--")).startswith("--"):
            raise InputError(f"{token} needs a value, as in {token}=VALUE")
        overrides[key] = value
    return arguments, overrides


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see {self.prog} --help")

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            raise make_unknown_name_error(
                str(action.metavar or action.dest).lower(), value, action.choices
            )


def _build_parser() -> argparse.ArgumentParser:
    parser = _ArgumentParser(prog="exjax", description="Learning without rewards in JAX.")
    parser.add_argument("--version", action="version", version=f"exjax {exjax.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def add_command(
        name: str, command: Any, description: str, overrides: bool = False
    ) -> argparse.ArgumentParser:
        epilog = OVERRIDE_HELP if overrides else None
        subparser = commands.add_parser(
            name, help=description, description=description, epilog=epilog
        )
        subparser.set_defaults(command=command, takes_overrides=overrides)
        return subparser

    run = add_command(
        "run", _handle_run, "train every seed of one experiment, or resume it", overrides=True
    )
    run.add_argument("config", help="a name such as exdm_maze or exdm_maze:paper, or a file")

    sweep = add_command(
        "sweep", _handle_sweep, "finish every run of an experiment file", overrides=True
    )
    sweep.add_argument("experiment", help="a name such as maze_table, or a file")
    sweep.add_argument("--only", default="*", metavar="GLOB", help="only runs with such names")
    sweep.add_argument("--dry-run", action="store_true", help="list the runs and their memory")
    sweep.add_argument(
        "--slurm",
        nargs="*",
        type=_parse_option,
        metavar="KEY=VALUE",
        help="submit runs to Slurm, with options such as partition=gpu gpus_per_node=1 time=60",
    )

    for subparser in (run, sweep):
        subparser.add_argument(
            "--workdir", required=True, metavar="DIR", help="the output directory"
        )
        subparser.add_argument("--quiet", action="store_true", help="show no progress bar")
        subparser.add_argument(
            "--distributed",
            nargs="?",
            const={},
            type=_parse_distributed,
            metavar=DISTRIBUTED_FORMAT,
            help="distribute the seeds over processes; under srun or mpirun it needs no value",
        )

    evaluate = add_command(
        "eval", _handle_eval, "score a saved run on new episodes", overrides=True
    )
    evaluate.add_argument("workdir", metavar="DIR", help="a run directory")
    evaluate.add_argument("--seed", type=int, metavar="N", help="by default, every seed")

    report = add_command("report", _handle_report, "compare runs in tables and plots")
    report.add_argument(
        "directories", nargs="+", metavar="DIR", help="run directories, or their ancestors"
    )
    report.add_argument("--out", metavar="DIR", help="by default, report/ in the first DIR")

    export = add_command("export", _handle_export, "write a run's replay buffer as a D4RL file")
    export.add_argument("workdir", metavar="DIR", help="a run directory")
    export.add_argument(
        "--relabel", metavar="NAME", help="take the rewards from a task, or from file.py:function"
    )
    export.set_defaults(takes_overrides=True)

    export_policy = add_command(
        "export-policy", _handle_export_policy, "write a run's policy for use without exjax"
    )
    export_policy.add_argument("workdir", metavar="DIR", help="a run directory")
    export_policy.add_argument(
        "--out", required=True, metavar="FILE", help="the .onnx or .jaxexport file to write"
    )
    export_policy.add_argument(
        "--step", type=int, metavar="N", help="a snapshot; by default, the latest checkpoint"
    )
    export_policy.add_argument(
        "--env-units", action="store_true", help="scale actions to the environment's bounds"
    )
    export_policy.add_argument(
        "--noise-input", action="store_true", help="add an input that selects each row's noise"
    )

    rollout = add_command(
        "rollout", _handle_rollout, "write new episodes as a D4RL file", overrides=True
    )
    rollout.add_argument("source", help="a run directory, random, or waypoint for maze2d")
    rollout.add_argument("--env", metavar="NAME", help="by default, the run's environment")
    rollout.add_argument("--episodes", type=int, default=10, metavar="N", help="default: 10")
    rollout.add_argument("--goal", type=_parse_point, metavar="X,Y", help="the goal position")
    rollout.add_argument("--explore", action="store_true", help="keep the exploration noise")

    for subparser in (export, rollout):
        subparser.add_argument(
            "--out", required=True, metavar="FILE", help="the HDF5 file to write"
        )
    for subparser in (export, export_policy, rollout):
        subparser.add_argument("--seed", type=int, metavar="N", help="by default, the run's lowest")
    for subparser in (evaluate, rollout):
        subparser.add_argument("--video", metavar="FILE", help="the first episode, as .gif or .mp4")
    for subparser in (evaluate, export, export_policy, rollout):
        subparser.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")

    allow = add_command(
        "allow", _handle_allow, "let exjax execute the code that a run's config names"
    )
    allow.add_argument("workdir", metavar="DIR", help="a run directory, or its config.json")

    config = add_command("config", _handle_config, "print every resolved setting", overrides=True)
    config.add_argument("config", help="a name such as exdm_maze or exdm_maze:paper, or a file")

    add_command("list", _handle_list, "list the configs, methods and environments")
    return parser
