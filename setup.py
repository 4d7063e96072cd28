"""The metadata is in pyproject.toml. This puts configs/ and experiments/ inside the package."""

from setuptools import find_packages, setup

SHIPPED = {"exjax.configs": "configs", "exjax.experiments": "experiments"}

setup(packages=[*find_packages(include=["exjax*"]), *SHIPPED], package_dir=SHIPPED)
