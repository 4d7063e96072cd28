"""Repair of the compilation cache, and the scope of its JAX settings."""

import warnings
import zlib

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from exjax.training.compilation_cache import configure_compilation_cache

MIN_SECONDS = "jax_persistent_cache_min_compile_time_secs"
SETTINGS = ("jax_compilation_cache_dir", "jax_enable_compilation_cache", MIN_SECONDS)


def get_settings():
    return {name: jax.config.values[name] for name in SETTINGS}


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda name: str(tmp_path))
    previous = get_settings()
    jax.config.update("jax_compilation_cache_dir", None)
    reset_cache()
    yield tmp_path
    for name, value in previous.items():
        jax.config.update(name, value)
    reset_cache()


def compile_program():
    with configure_compilation_cache(), warnings.catch_warnings(action="error"):
        jax.config.update(MIN_SECONDS, 0)
        jax.jit(lambda x: 3 * x).lower(np.ones(2, "f")).compile()


@pytest.mark.parametrize("fraction", [0, 0.5])
@pytest.mark.parametrize("is_user_directory", [False, True])
def test_truncated_entry_is_rewritten(fraction, is_user_directory, cache_directory):
    if is_user_directory:
        jax.config.update("jax_compilation_cache_dir", str(cache_directory))
    compile_program()
    (entry,) = cache_directory.glob("*-cache")
    modified = entry.stat().st_mtime_ns
    compile_program()
    assert entry.stat().st_mtime_ns == modified

    truncated = entry.read_bytes()[: int(fraction * entry.stat().st_size)]
    entry.write_bytes(truncated)
    compile_program()
    assert entry.stat().st_size > len(truncated)
    compile_program()


def test_non_zstd_entry_is_kept(cache_directory):
    (entry := cache_directory / "other-cache").write_bytes(zlib.compress(b"executable"))
    compile_program()
    assert entry.exists()


def test_settings_are_restored_when_the_last_overlapping_block_exits(cache_directory):
    expected, first, second = (
        get_settings(),
        configure_compilation_cache(),
        configure_compilation_cache(),
    )
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert jax.config.jax_compilation_cache_dir == str(cache_directory)
    assert get_settings() == expected


def test_setting_changed_inside_block_is_not_restored():
    with configure_compilation_cache():
        jax.config.update(MIN_SECONDS, 7.0)
    assert get_settings()[MIN_SECONDS] == 7


def test_disabled_cache_changes_no_setting():
    jax.config.update("jax_enable_compilation_cache", False)
    expected = get_settings()
    with configure_compilation_cache():
        assert get_settings() == expected
