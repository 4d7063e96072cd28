"""An MkDocs hook that adds a page of every setting, with its type, default and description."""

import dataclasses
import html
import pkgutil
from collections.abc import Iterator
from types import NoneType
from typing import Any, Literal, Union, get_args, get_origin

from annotated_types import Ge, Gt, Le, Lt
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

from exjax.runs.config.dataset import DatasetConfig
from exjax.runs.config.descriptions import get_descriptions
from exjax.runs.config.environment import EnvConfig
from exjax.runs.config.experiment import RunConfig
from exjax.runs.config.inheritance import PretrainedConfig
from exjax.runs.config.validation import get_choice, get_config_keys
from exjax.settings import STATIC, get_field_types, is_settings, unwrap_annotation
from exjax.training.online import OnlineLoopConfig
from exjax.utils.registry import METHODS

INTRODUCTION = """# Settings

These defaults are the classes' own. A config such as `exdm_maze` overrides many of them, and
`exjax config NAME` prints the result. Float settings of a method or a component can be
[hyperparameters](../runs.md#a-run-as-a-pure-function), unless they are marked static."""
COMMON_SETTINGS = {
    "Environment": EnvConfig,
    "Run": RunConfig,
    "Online loop": OnlineLoopConfig,
    "Dataset": DatasetConfig,
    "Fine-tuning": PretrainedConfig,
}
BOUND_OPERATORS = {Ge: "≥", Gt: ">", Le: "≤", Lt: "<"}
TABLE_HEADER = "| Key | Type | Default | Description |\n|---|---|---|---|"


def on_files(files: Files, config: MkDocsConfig) -> None:
    files.append(File.generated(config, "reference/settings.md", content=format_page()))


def format_page() -> str:
    blocks = [INTRODUCTION, "## Common settings"]
    blocks += [format_section(title, cls) for title, cls in COMMON_SETTINGS.items()]
    blocks.append("## Methods")
    components: dict[str, dict[type, str]] = {}
    for method_name, target in METHODS.items():
        method = pkgutil.resolve_name(target)
        blocks.append(format_section(f"`method={method_name}`", method))
        for key in get_config_keys(method):
            if choice := get_choice(method, key):
                classes = {pkgutil.resolve_name(path): name for name, path in choice.known.items()}
                components.setdefault(key, {}).update(classes)
    for key, classes in components.items():
        blocks.append(f"## Components: `{key}`")
        for cls, name in classes.items():
            blocks.append(format_section(f"`{key}.name={name}`", cls, f"{key}."))
    return "\n\n".join(blocks)


def format_section(title: str, cls: type, prefix: str = "") -> str:
    rows = [f"| {' | '.join(row)} |" for row in iterate_rows(cls, prefix)]
    table = "\n".join([TABLE_HEADER, *rows]) if rows else "It has no settings."
    return f"### {title}\n\n`{cls.__module__}.{cls.__name__}`\n\n{table}"


def iterate_rows(cls: type, prefix: str, defaults: Any = None) -> Iterator[tuple[str, ...]]:
    """Yields the cells of each setting. The instance `defaults` overrides the class's defaults."""
    hints, descriptions = get_field_types(cls), get_descriptions(cls)
    fields = {field.name: field for field in dataclasses.fields(cls)}
    for key, name in get_config_keys(cls).items():
        base, _ = unwrap_annotation(hints[name])
        default = getattr(defaults, name, fields[name].default)
        description = descriptions.get(name, "").replace("|", r"\|")
        if choice := get_choice(cls, key):
            options = ", ".join(f"`{option}`" for option in choice.known)
            yield f"`{prefix}{key}.name`", options, "required", description
        elif is_settings(base):
            yield from iterate_rows(base, f"{prefix}{key}.", default)
        else:
            value = "required" if default is dataclasses.MISSING else f"`{default!r}`"
            yield f"`{prefix}{key}`", format_type(hints[name]), value, description


def format_type(hint: Any) -> str:
    """Returns a type and its bounds, such as `float > 0, ≤ 1`."""
    base, marks = unwrap_annotation(hint)
    origin, arguments = get_origin(base), get_args(base)
    if origin is Literal:
        return ", ".join(f"`{value}`" for value in arguments)
    if origin is Union:
        return " or ".join(map(format_type, arguments))
    if origin is tuple:
        return f"tuple of ({format_type(arguments[0])})"
    constraints = [
        f"{BOUND_OPERATORS[type(mark)]} {dataclasses.astuple(mark)[0]}"
        for mark in marks
        if type(mark) in BOUND_OPERATORS
    ]
    constraints += ["static"] * (STATIC in marks)
    name = "None" if base is NoneType else base.__name__
    return html.escape(f"{name} {', '.join(constraints)}".replace(str(2**31), "2^31").strip())
