site_name: exjax
site_dir: build/docs
strict: true
use_directory_urls: false # Links then work without a server.
exclude_docs: hooks/

theme:
  name: readthedocs
  highlightjs: false # It loads from a CDN.

hooks:
  - docs/hooks/readme_index.py
  - docs/hooks/api_reference.py
  - docs/hooks/settings_reference.py

plugins:
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - pymdownx.superfences

validation:
  anchors: warn
  omitted_files: warn

nav:
  - index.md
  - Usage:
      - your-own-environment.md
      - runs.md
      - sweeps.md
      - environments.md
      - pixels.md
      - datasets.md
      - scaling.md
      - extending.md
      - custom-networks.md
  - Methods:
      - methods.md
      - exdm.md
      - baselines.md
      - finetuning.md
      - diffusion.md
      - tldr.md
      - planning.md
      - explore-then-plan.md
  - Measurements:
      - results.md
      - speed.md
  - Reference:
      - reference/api.md
      - reference/functional.md
      - reference/interfaces.md
      - reference/settings.md
      - run-folder.md
      - architecture.md
