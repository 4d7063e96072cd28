"""A MuJoCo task, written once for both back ends."""

import abc
import copy
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from exjax.envs.base import Env, Outcome
from exjax.envs.coverage import CoverageGrid
from exjax.envs.physics.c_backend import CBackend
from exjax.envs.physics.rendering import PoseRenderer
from exjax.envs.physics.starts import InitialStateSampler
from exjax.envs.physics.view import StateVectorLayout, View
from exjax.envs.planar_goals import UniformGoals
from exjax.envs.renderer import Renderer
from exjax.errors import InputError, make_unknown_name_error
from exjax.types import Array, Key, Spec
from exjax.utils import imports
from exjax.utils.backend import is_cpu_backend
from exjax.utils.tree_utils import select_tree

#: With fewer environments than this, C MuJoCo is faster than MJX on an accelerator.
MJX_MIN_ENVS = 256


class Episode(NamedTuple):
    """The parameters that are sampled at a reset and fixed for the episode."""

    body: Array
    goal: Array


class ArenaBounds(NamedTuple):
    """The ±(x, y) bounds of an open arena, where observations start with the position."""

    coverage: tuple[int, int]
    goals: tuple[int, int]
    goal_count: int = 20


class PhysicsState(NamedTuple):
    simulation: Array  # In the back end's representation.
    infos: dict[str, Array]  # qpos, qvel, act, and any inputs such as `mocap_pos` and `time`.
    episode: Episode
    memory: Any = None  # Per-episode state of a task that overrides `step`.


class Physical(Env):
    """A subclass defines `randomize` in NumPy, and `observe` and `reward` in JAX."""

    substeps: int
    repeat: ClassVar[int] = 1  # Control steps for each action. Their rewards are summed.
    episode_length: ClassVar[int] = 1000
    angles: tuple[int, ...] = ()
    statistics: ClassVar[tuple[tuple[float, ...], ...]] = ()
    field: ClassVar[ArenaBounds | None] = None
    #: Builds the goals of a task that has a `field`.
    goal_set_class: ClassVar[type[UniformGoals]] = UniformGoals
    camera: str | int | None = None  # A camera's name or index. None: MuJoCo's default view.
    #: The features of the model that MJX does not support, if any.
    mjx_lacks: ClassVar[str | None] = None

    def __init__(
        self,
        model: mujoco.MjModel,
        masses: Sequence[float] = (1.0,),
        physics: str | None = None,
        num_envs: int = 1,
        bin_size: float | None = None,
    ) -> None:
        """Episodes cycle through copies of `model`, with masses scaled by each of `masses`."""
        if not np.ptp(model.actuator_ctrlrange, axis=1).all():
            raise InputError(
                "every actuator needs a ctrlrange, which actions in [-1, 1] are scaled to"
            )
        if model.nhistory or model.npluginstate:
            raise InputError("models whose delays or plugins have a state are not supported")
        _disable_default_log_file()
        if self.field:
            self.bins = CoverageGrid.from_bounds(self.field.coverage, bin_size or 1.0)
            self.goal_set = self.goal_set_class(self, self.field.goal_count, self.field.goals)
        elif bin_size:
            raise InputError("this task observes no position, so it has no setting 'bin_size'")
        self.model, self.masses, self._layout = model, np.array(masses), StateVectorLayout(model)
        self.step_seconds = model.opt.timestep * self.substeps * self.repeat
        bodies = [_with_mass(model, factor) for factor in masses]
        self._start_sampler = InitialStateSampler(bodies, self.randomize)
        self.physics = physics or self._select_default_physics(num_envs)
        try:
            self._backend = self._get_backend_class()(bodies, self.substeps)
        except NotImplementedError as error:
            raise InputError(f"physics='mjx' does not support this model: {error}") from error
        self.only_reset_calls_host = not self._backend.calls_host  # `randomize` is NumPy code.
        vector = jax.ShapeDtypeStruct((self._layout.size,), np.float32)
        (size,) = jax.eval_shape(lambda x: self.observe(self._layout.unpack_view(x)), vector).shape
        terminates = type(self).terminated is not Physical.terminated
        self.spec = Spec(
            size,
            model.nu,
            self.episode_length,
            terminates,
            len(masses),
            self.angles,
            self.statistics,
        )

    @abc.abstractmethod
    def randomize(
        self, model: mujoco.MjModel, data: mujoco.MjData, rng: np.random.Generator
    ) -> None:
        """Overwrites the default qpos, qvel and act in `data` with a start state.

        Any of `view.INPUT_FIELDS` that it sets holds for the episode. It must not change `model`.
        """

    @abc.abstractmethod
    def observe(self, view: View) -> Array: ...

    @abc.abstractmethod
    def reward(self, view: View, action: Array, episode: Episode) -> Array: ...

    def terminated(self, view: View, episode: Episode) -> Array:
        return jnp.array(False)

    def draw_goal(self, key: Key) -> Array:
        return jnp.zeros(0)

    def init_memory(self, qpos: Array, key: Key) -> Any:
        return None

    def get_goal_qpos(self, goal: Array) -> Array:
        """Returns the qpos in which to render `goal`, from `goal_set.create_observation`."""
        return goal[: self.model.nq]

    def sensor(self, view: View, *names: str) -> Array:
        sensors = map(self.model.sensor, names)
        return jnp.concatenate([view.sensordata[s.adr[0] : s.adr[0] + s.dim[0]] for s in sensors])

    def reset(self, key: Key) -> tuple[PhysicsState, Array]:
        return self.reset_initial(key, jnp.int32(0))

    def reset_initial(self, key: Key, index: Array) -> tuple[PhysicsState, Array]:
        return self._reset_masked(jnp.array(True), jnp.int32(index) % self.spec.bodies, key)

    def reset_if(
        self, should_reset: Array, state: PhysicsState, obs: Array, key: Key
    ) -> tuple[PhysicsState, Array]:
        body = (state.episode.body + 1) % self.spec.bodies
        return select_tree(should_reset, self._reset_masked(should_reset, body, key), (state, obs))

    def step(self, state: PhysicsState, action: Array) -> tuple[PhysicsState, Outcome]:
        action, episode = jnp.clip(jnp.asarray(action, jnp.float32), -1, 1), state.episode

        def run_control_step(carry: Any, _: None) -> tuple[Any, tuple[Array, Array]]:
            simulation, inputs = carry
            simulation, vector = self._backend.step(simulation, episode.body, action, inputs)
            if "time" in inputs:
                inputs = inputs | {"time": inputs["time"] + self.step_seconds / self.repeat}
            return (simulation, inputs), (
                vector,
                self.reward(self._layout.unpack_view(vector), action, episode),
            )

        inputs = {name: state.infos[name] for name in self._start_sampler.input_defaults}
        (simulation, inputs), (vectors, rewards) = jax.lax.scan(
            run_control_step, (state.simulation, inputs), length=self.repeat
        )
        view = self._layout.unpack_view(vectors[-1])
        outcome = Outcome(self.observe(view), rewards.sum(), self.terminated(view, episode))
        return PhysicsState(simulation, self._extract_infos(vectors[-1]) | inputs, episode), outcome

    def extras(self, state: PhysicsState) -> dict[str, Array]:
        return {"body": state.episode.body} if self.spec.bodies > 1 else {}

    def infos(self, state: PhysicsState) -> dict[str, Array]:
        return state.infos

    def restore_state(self, infos: dict[str, Any], key: Key) -> PhysicsState:
        """Builds a state from `qpos`, `qvel` and any `act`, `qacc_warmstart`, `body` and inputs.

        They are NumPy arrays with any batch shape, and keep their precision on the C back end.
        """
        batch_shape, model = infos["qpos"].shape[:-1], self.model
        sizes = {"qpos": model.nq, "qvel": model.nv, "act": model.na, "qacc_warmstart": model.nv}
        parts = {
            name: infos.get(name, np.zeros((*batch_shape, size))) for name, size in sizes.items()
        }
        float64_state = np.concatenate(list(parts.values()), -1, dtype=np.float64)
        body = np.broadcast_to(infos.get("body", 0), batch_shape)
        inputs = {
            name: np.broadcast_to(np.float32(infos.get(name, default)), batch_shape + default.shape)
            for name, default in self._start_sampler.input_defaults.items()
        }
        build: Any = functools.partial(self._create_state, key)
        for _ in batch_shape:
            build = jax.vmap(build)
        bits = float64_state.view(np.uint32)
        return build(bits, jnp.float32(float64_state), inputs, jnp.int32(body))

    @functools.cached_property
    def frames(self) -> Renderer | None:  # type: ignore[override]
        """A property, so that a method can override it."""
        return PoseRenderer(self.model, self.camera, self.update_lights)

    def update_lights(self, model: mujoco.MjModel, qpos: np.ndarray) -> None:
        """Sets the lights of the renderer's copy of `model` for the pose `qpos`."""

    def _reset_masked(self, reset_mask: Array, body: Array, key: Key) -> tuple[PhysicsState, Array]:
        start_key, episode_key = jax.random.split(key)
        bits, vector, inputs = self._start_sampler.draw(reset_mask, body, start_key)
        return self._create_state(episode_key, bits, vector, inputs, body), self.observe(
            self._layout.unpack_view(vector)
        )

    def _create_state(
        self, key: Key, bits: Array, vector: Array, inputs: dict[str, Array], body: Array
    ) -> PhysicsState:
        episode = Episode(body, self.draw_goal(key))
        infos = self._extract_infos(vector) | inputs
        memory = self.init_memory(infos["qpos"], key)
        return PhysicsState(self._backend.create_state(bits, vector), infos, episode, memory)

    def _extract_infos(self, vector: Array) -> dict[str, Array]:
        state = self._layout.unpack_state(vector)
        return {name: state[name] for name in ("qpos", "qvel", "act") if state[name].size}

    def _select_default_physics(self, num_envs: int) -> str:
        return "c" if self.mjx_lacks or num_envs < MJX_MIN_ENVS or is_cpu_backend() else "mjx"

    def _get_backend_class(self) -> Any:
        if self.physics == "c":
            return CBackend
        if self.physics != "mjx":
            raise make_unknown_name_error("physics", str(self.physics), ("c", "mjx"))
        if self.mjx_lacks:
            raise InputError(
                f"physics='mjx' does not support this task: MJX lacks {self.mjx_lacks}"
            )
        imports.require_package("mujoco.mjx", extra="mujoco")
        from exjax.envs.physics.mjx_backend import MJXBackend  # It takes a second to import.

        return MJXBackend


def _disable_default_log_file() -> None:
    """MuJoCo would log each unstable step to a file in the working directory.

    Its console output, a warning handler and a log file that the user has named are unaffected.
    """
    log_config = mujoco.MjLogConfig.get()
    if log_config.logfile == "MUJOCO_LOG.TXT":
        log_config.logto_file = False
        log_config.set()


def _with_mass(model: mujoco.MjModel, factor: float) -> mujoco.MjModel:
    """Scales masses but not inertias, as in the benchmark. Centers of mass need subtree masses."""
    if factor != 1:
        model = copy.copy(model)
        model.body_mass *= factor
        model.body_subtreemass *= factor
    return model
