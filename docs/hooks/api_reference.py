"""An MkDocs hook that adds the API pages, which mkdocstrings renders from the docstrings."""

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

#: Each page's title, and the modules and classes that it documents.
PAGES = {
    "reference/api.md": ("Python API", ["exjax", "exjax.runs.loaded_run.LoadedRun"]),
    "reference/functional.md": ("Equations", ["exjax.functional"]),
    "reference/interfaces.md": (
        "Interfaces",
        [
            "exjax.agents.base",
            "exjax.learners.base",
            "exjax.rewards.base",
            "exjax.envs.base",
            "exjax.data.buffer",
            "exjax.networks.model",
            "exjax.settings",
            "exjax.types",
            "exjax.testing",
        ],
    ),
}


def on_files(files: Files, config: MkDocsConfig) -> None:
    for path, (title, names) in PAGES.items():
        content = "\n\n".join([f"# {title}", *(f"::: {name}" for name in names)])
        files.append(File.generated(config, path, content=content))
