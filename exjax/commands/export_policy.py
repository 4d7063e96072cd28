"""The `export-policy` command: writes a run's policy as a file that runs without exjax."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from exjax.agents.base import GoalReacher, Policy, get_goal_policy
from exjax.errors import InputError, RunError
from exjax.runs.loaded_run import LoadedRun, denormalize_actions, load
from exjax.runs.storage.output_files import validate_output_file
from exjax.training.compilation_cache import configure_compilation_cache
from exjax.types import Array, PyTree
from exjax.utils import imports
from exjax.utils.file_io import create_output
from exjax.utils.jaxprs import find_used_inputs
from exjax.utils.prng import make_key

OBS, GOAL, NOISE_INDEX, ACTION = "obs", "goal", "noise_index", "action"
PLATFORMS = ("cpu", "cuda")
CHECKED_ROW_COUNT = 64
#: On an action in [-1, 1]. A diffusion sampler amplifies rounding errors.
TOLERANCE = 2e-3
#: Rounding can change which of two almost equal candidate actions a policy selects.
MAX_MISMATCHED_ROWS = 3

type RowSpecs = Mapping[str, jax.ShapeDtypeStruct]
type RowPolicy = Callable[..., Array]
#: A file's content, and a function of its inputs that executes that content.
type SerializedPolicy = tuple[bytes, Callable[[Mapping[str, np.ndarray]], Any]]


@configure_compilation_cache()
def export_policy(
    workdir: str | Path,
    out: str | Path,
    seed: int | None = None,
    step: int | None = None,
    overwrite: bool = False,
    env_units: bool = False,
    noise_input: bool = False,
) -> str:
    """Writes a seed's `act` to `out`, a `.onnx` or `.jaxexport` file, and returns its signature.

    The inputs are `obs`, and `goal` for a goal-conditioned agent: float32 [batch, obs_size].

    Args:
        workdir: The run directory.
        out: The file, whose suffix selects the format.
        seed: By default, the lowest seed that has a checkpoint.
        step: The step of a snapshot. By default, the latest checkpoint.
        overwrite: Whether `out` may exist.
        env_units: Scales the flat action from [-1, 1] to the environment's bounds.
        noise_input: Adds the int32 [batch] input `noise_index`, which selects the noise that a
            stochastic policy samples each row from. Without it, that is the row's index.
    """
    path = validate_output_file(out, overwrite)
    if path.suffix not in _SERIALIZERS:
        raise InputError(f"{out}: the suffix must be {' or '.join(_SERIALIZERS)}")
    if path.suffix == ".onnx":
        for package in ("onnx", "onnxruntime"):
            imports.require_package(package, extra="onnx")
    run = load(workdir, seed, step)
    if env_units and run.action_codec is None:
        raise InputError(
            f"env_units needs a Gymnasium action space, and {run.config['env']} has none; its "
            "actions are in [-1, 1]"
        )
    obs_spec = jax.ShapeDtypeStruct((run.env.spec.obs_size,), np.float32)
    vector_names = (OBS, GOAL) if isinstance(run.agent, GoalReacher) else (OBS,)
    row_specs = dict.fromkeys(vector_names, obs_spec)
    row_specs[NOISE_INDEX] = jax.ShapeDtypeStruct((), np.int32)
    _check_is_stateless(run)

    env_units = env_units or run.acts_in_data_units
    with jax.default_matmul_precision(run.config["precision"]):
        policy = _create_row_policy(run, env_units)
        content, execute = _SERIALIZERS[path.suffix](policy, row_specs, noise_input)
    if not noise_input:
        del row_specs[NOISE_INDEX]
    _check_matches_act(run, execute, row_specs, env_units)
    with create_output(path) as temporary_path:
        temporary_path.write_bytes(content)
    inputs = ", ".join(_format_tensor(name, spec) for name, spec in row_specs.items())
    action_spec = jax.ShapeDtypeStruct((run.env.spec.action_size,), np.float32)
    return f"{inputs} -> {_format_tensor(ACTION, action_spec)}"


def _begin_episode(run: LoadedRun, goal: Array | None) -> tuple[Policy, PyTree]:
    if not isinstance(run.agent, GoalReacher):
        return run.agent, run.agent.begin_episode(run.state, None, make_key(0))
    policy = get_goal_policy(run.agent)
    return policy, policy.init_goal_carry(run.state, jnp.asarray(goal))


def _check_is_stateless(run: LoadedRun) -> None:
    """Raises `InputError` if an action depends on a part of the carry that observations change."""
    obs, key = jnp.zeros(run.env.spec.obs_size), make_key(0)
    policy, carry = _begin_episode(run, obs)

    def compute_second_action(first_obs: Array) -> Array:
        _, next_carry = policy.act(run.state, carry, first_obs, key, False)
        return policy.act(run.state, next_carry, obs, key, False)[0]

    if any(find_used_inputs(compute_second_action, obs)):
        raise InputError(
            f"the policy of method {run.config['method']!r} cannot be exported: its carry, such as "
            "a plan, depends on earlier observations; use exjax.load or exjax rollout"
        )


def _create_row_policy(run: LoadedRun, env_units: bool) -> RowPolicy:
    """Returns `act` for one row, as a function of `obs`, any `goal`, and `noise_index`."""

    def compute_action(obs: Array, *arguments: Array) -> Array:
        *goal, noise_index = arguments
        policy, carry = _begin_episode(run, goal[0] if goal else None)
        # This equals `split(key, batch)[noise_index]`, which needs a static batch size.
        key = jax.random.fold_in(make_key(0), noise_index)
        action, _ = policy.act(run.state, carry, obs, key, False)
        return denormalize_actions(run.action_codec, action) if env_units else action

    return compute_action


def _serialize_jax(policy: RowPolicy, row_specs: RowSpecs, noise_input: bool) -> SerializedPolicy:
    def compute_actions(*inputs: Array) -> Array:
        row_indices = () if noise_input else (jnp.arange(inputs[0].shape[0]),)
        return jax.vmap(policy)(*inputs, *row_indices)

    (batch_size,) = jax.export.symbolic_shape("batch")
    batch_specs = [
        jax.ShapeDtypeStruct((batch_size, *spec.shape), spec.dtype)
        for name, spec in row_specs.items()
        if noise_input or name != NOISE_INDEX
    ]
    exported = jax.export.export(jax.jit(compute_actions), platforms=PLATFORMS)(*batch_specs)
    content = exported.serialize()
    return bytes(content), lambda inputs: jax.export.deserialize(content).call(*inputs.values())


def _serialize_onnx(policy: RowPolicy, row_specs: RowSpecs, noise_input: bool) -> SerializedPolicy:
    import onnxruntime

    from exjax.utils.onnx_conversion.translation import convert_to_onnx

    model = convert_to_onnx(policy, row_specs, ACTION, None if noise_input else NOISE_INDEX)
    content = model.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda inputs: session.run([ACTION], inputs)[0]


_SERIALIZERS = {".onnx": _serialize_onnx, ".jaxexport": _serialize_jax}


def _check_matches_act(
    run: LoadedRun, execute: Callable[..., Any], row_specs: RowSpecs, env_units: bool
) -> None:
    """Raises unless `execute` returns the actions of `run.act` on a random batch."""
    generator = np.random.default_rng(0)
    inputs = {
        name: np.arange(CHECKED_ROW_COUNT, dtype=spec.dtype)
        if name == NOISE_INDEX
        else generator.standard_normal((CHECKED_ROW_COUNT, *spec.shape), spec.dtype)
        for name, spec in row_specs.items()
    }
    codec = run.action_codec if env_units else None
    expected = run.act(inputs[OBS], goal=inputs.get(GOAL))
    expected = expected if run.acts_in_data_units else denormalize_actions(codec, expected)
    if not np.isfinite(np.asarray(expected)).all():
        raise InputError(f"the policy of seed {run.seed} returns NaN or infinity")
    radius = 1.0 if codec is None else (np.float64(codec.high) - codec.low) / 2
    matches = np.isclose(execute(inputs), expected, rtol=1e-6, atol=TOLERANCE * radius)
    if (mismatch_count := np.count_nonzero(~matches.all(-1))) > MAX_MISMATCHED_ROWS:
        raise RunError(
            f"the exported policy differs from act on {mismatch_count} of {CHECKED_ROW_COUNT} "
            "random observations, so no file was written"
        )


def _format_tensor(name: str, row_spec: jax.ShapeDtypeStruct) -> str:
    return f"{name}: {row_spec.dtype}[{', '.join(map(str, ('batch', *row_spec.shape)))}]"
