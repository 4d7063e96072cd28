import os
import tempfile

import pytest
from hypothesis import settings

os.environ["MUJOCO_GL"] = "disable"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # Workers and subprocesses share a temporary compilation cache, not the user's.
    if not hasattr(config, "workerinput"):
        cache = tempfile.TemporaryDirectory()
        config.add_cleanup(cache.cleanup)
        os.environ["XDG_CACHE_HOME"] = cache.name
        os.environ["XDG_STATE_HOME"] = cache.name  # The allowlist of user code.
    # Quick tests train for milliseconds, so optimizing their programs would be most of their time.
    if config.getoption("markexpr") == "not slow":
        flags = "--xla_backend_optimization_level=0 --xla_cpu_opt_preset=FAST_COMPILE"
        os.environ.setdefault("XLA_FLAGS", flags)


@pytest.fixture(autouse=True)
def disable_figures(request, monkeypatch):
    """Drawing takes longer than a quick test's run. Shared fixtures and slow tests still draw."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr("exjax.analysis.run_figures.draw_figures", lambda run: None)


@pytest.fixture(autouse=True)
def clear_compiled_programs(request):
    """Slow tests share few compiled programs, which would total over 20 GB."""
    yield
    if request.node.get_closest_marker("slow"):
        import jax

        from exjax.training.compilation import get_compiled_loop

        get_compiled_loop.cache_clear()
        jax.clear_caches()


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """A finished run of the small config with two seeds. Tests that modify it use a copy."""
    from helpers import make_small_config

    import exjax

    workdir = tmp_path_factory.mktemp("runs") / "finished"
    exjax.run(make_small_config(seeds=(0, 1)), workdir, progress=False)
    return workdir


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """A run with two seeds, an action score network, and a snapshot at step 200 of 400."""
    from helpers import GOAL_MAZE, make_small_config

    import exjax

    workdir = tmp_path_factory.mktemp("runs") / "pretrained"
    network_widths = {"reward__state_net__width": 8, "reward__action_net__width": 8}
    config = make_small_config(
        "exdm_urlb", env=GOAL_MAZE, seeds=(0, 1), snapshots=200, **network_widths
    )
    exjax.run(config, workdir, progress=False)
    return workdir
