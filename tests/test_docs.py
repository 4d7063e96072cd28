"""The docs agree with the code that they describe."""

import pkgutil
import re
import runpy

import pytest
from helpers import ROOT

from exjax import functional
from exjax.runs.config.descriptions import describe_config
from exjax.runs.storage import renamed_keys
from exjax.utils import registry

DOCS = ROOT / "docs"
RENAME_PATTERN = re.compile(r"`(\w+)` → `(\w+)`(?: \(values: ([^)]*)\))?")


def test_renamed_settings_table_matches_the_migration():
    section = (DOCS / "run-folder.md").read_text().partition("## Renamed settings")[2]
    documented = []
    for group_cell, rename_cell in re.findall(r"^\| (.+?) \| (.+) \|$", section, re.M):
        groups = re.findall(r"`(.+?)`", group_cell) or [""]
        for old, new, value_text in RENAME_PATTERN.findall(rename_cell):
            (entry,) = (e for e in renamed_keys.SETTINGS if (e.old, e.new) == (old, new))
            assert all(re.fullmatch(entry.parent, group) for group in groups), entry
            assert dict(re.findall(r"`(\w+)` is `(\w+)`", value_text)) == entry.values
            documented.append(entry)
    assert [entry for entry in renamed_keys.SETTINGS if entry not in documented] == []


def test_methods_table_names_each_function_with_its_source_file():
    rows = re.findall(r"\| (`[\w`, ]+`) \| `(.+)\.py` \|", (DOCS / "methods.md").read_text())
    assert rows
    for names, path in rows:
        for name in re.findall(r"\w+", names):
            assert getattr(functional, name).__module__ == f"exjax.{path.replace('/', '.')}"


@pytest.fixture(scope="module")
def settings_page():
    pytest.importorskip("mkdocs")
    return runpy.run_path(DOCS / "hooks" / "settings_reference.py")["format_page"]()


def test_settings_reference_covers_every_registered_class(settings_page):
    tables = [table for table in vars(registry).values() if isinstance(table, dict)]
    targets = {
        target
        for table in tables
        for target in table.values()
        if isinstance(target, str) and target.startswith("exjax.")
    }
    assert len(targets) > len(registry.METHODS) + len(registry.REWARDS)
    for cls in map(pkgutil.resolve_name, targets):
        assert f"`{cls.__module__}.{cls.__name__}`" in settings_page


@pytest.mark.parametrize("config_name", ["exdm_maze", "tldr", "sage"])
def test_settings_reference_lists_every_key_of_a_config(settings_page, config_name):
    documented = set(re.findall(r"^\| `([\w.]+)`", settings_page, re.M))
    keys = {setting.key for setting in describe_config(config_name)}
    assert keys - documented == {"method"}
