"""`exjax.functional` exports every equation, and each documents its shapes."""

import importlib
import inspect
import pkgutil
import re

from exjax import functional

PACKAGES = ("agents", "diffusion", "learners", "rewards", "sage")
#: Public functions that operate on exjax's own batches, networks or agents, and not on arrays.
NON_EQUATIONS = {
    "apply_spectral_norm",
    "check_pixel_support",
    "check_same_module",
    "compute_corruption_auroc",
    "condition_denoiser",
    "copy_critic_parameters",
    "perturb_windows",
    "create_pixel_encoder",
    "get_critic_inputs",
    "get_goal_policy",
    "get_uniform_batch",
    "make_neighbor_mask",
    "run_power_iteration",
    "select_critic",
    "select_if_exploring",
}
#: A list of axes such as `[batch, d]` or `[..., d]`, or a statement such as "of the same shape".
SHAPE_PATTERN = re.compile(
    r"(?<![\w)])\[(\.\.\.|[a-z]+[],])|\bscalars?\b|\bshape\b|\belementwise\b"
)


def iterate_public_functions():
    for package_name in PACKAGES:
        package = importlib.import_module(f"exjax.{package_name}")
        for info in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            module = importlib.import_module(info.name)
            for name, function in inspect.getmembers(module, inspect.isroutine):
                if function.__module__ == info.name and not name.startswith("_"):
                    yield name, function


def test_every_public_equation_is_exported_under_its_own_name():
    missing = {
        name
        for name, function in iterate_public_functions()
        if getattr(functional, name, None) is not function
    }
    assert missing == NON_EQUATIONS


def test_all_lists_every_public_name():
    assert set(functional.__all__) == {name for name in vars(functional) if name[0] != "_"}


def test_every_equation_documents_its_shapes():
    undocumented = [
        name
        for name, function in inspect.getmembers(functional, inspect.isroutine)
        if not SHAPE_PATTERN.search(function.__doc__ or "")
    ]
    assert undocumented == []
