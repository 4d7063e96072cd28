"""Translates the `env_spec` of a Minari dataset to environment settings.

The metadata is untrusted. Its entry point is never imported: the id has to be in Gymnasium's
registry, which only `TRUSTED_PACKAGES` and modules in the user's allowlist may extend.
"""

import importlib
import json
from collections.abc import Mapping
from typing import Any

from exjax.errors import InputError
from exjax.runs.config import user_code
from exjax.utils import imports

#: The packages that exjax's extras install and that register environments, with their extras.
TRUSTED_PACKAGES = {"gymnasium_robotics": "kitchen"}
#: Wrappers that change no observation, action, reward or flag.
PASSIVE_WRAPPERS = ("RecordEpisodeStatistics", "RecordVideo", "PassiveEnvChecker", "OrderEnforcing")
#: A time limit of this many steps serves to record one endless episode, not to evaluate.
ENDLESS_EPISODE_LENGTH = 100_000


def create_env_settings(env_spec: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `env`, `env_kwargs` and `episode_length`, or raises `InputError` with the cause."""
    imports.require_package("gymnasium", extra="gymnasium")
    import gymnasium

    env_id = env_spec.get("id")
    if not isinstance(env_id, str) or ":" in env_id:
        raise InputError(f"{env_id!r} is not a Gymnasium id")
    for wrapper in env_spec.get("additional_wrappers") or ():
        if wrapper["name"] not in PASSIVE_WRAPPERS:
            raise InputError(f"it was recorded with the wrapper {wrapper['name']}")

    entry_point = str(env_spec.get("entry_point"))
    module = _import_registering_module(env_id, entry_point.partition(":")[0])
    if (registered_spec := gymnasium.registry.get(env_id)) is None:
        raise InputError(f"{env_id} is not registered, and its entry point is {entry_point}")

    defaults = json.loads(json.dumps(registered_spec.kwargs, default=repr))
    env_kwargs = {
        key: value
        for key, value in (env_spec.get("kwargs") or {}).items()
        if key != "render_mode" and (key not in defaults or defaults[key] != value)
    }
    for code in user_code.find_code(env_kwargs):
        raise InputError(f"its argument {code.key} names the code {code.location}")
    length = int(env_spec.get("max_episode_steps") or ENDLESS_EPISODE_LENGTH)
    return {
        "env": f"gymnasium:{module}:{env_id}" if module else f"gymnasium:{env_id}",
        "env_kwargs": env_kwargs,
        "episode_length": length if length < ENDLESS_EPISODE_LENGTH else None,
    }


def _import_registering_module(env_id: str, entry_module: str) -> str | None:
    """Imports and returns `entry_module` or its top-level package, if it may be executed."""
    package = entry_module.partition(".")[0]
    if package in TRUSTED_PACKAGES:
        imports.require_package(package, TRUSTED_PACKAGES[package])
        importlib.import_module(package)
        return package
    if package in ("gymnasium", "exjax") or not package.isidentifier():
        return None
    for module in (package, entry_module):
        env_values = {"env": f"gymnasium:{module}:{env_id}"}
        try:
            user_code.check_code_allowed(env_values, "DIR")
        except InputError:
            continue
        # A reference without a hash passes the check because it names nothing that exists.
        if all(code.content_hash for code in user_code.find_code(env_values)):
            importlib.import_module(module)
            return module
    return None
