"""`mujoco:path/model.xml`: an MJCF model as an environment with no reward."""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import jax.numpy as jnp
import mujoco
import numpy as np

from exjax.envs.physics.base import Episode, Physical
from exjax.envs.physics.view import View
from exjax.envs.spaces import ActionCodec
from exjax.errors import InputError, make_unknown_name_error
from exjax.settings import Count, NonNegative, Positive, Settings
from exjax.types import Array

CONTROL_SECONDS = 0.02
DIRECTORY_ATTRIBUTES = ("assetdir", "meshdir", "texturedir")


class ModelOptions(Settings):
    """The `env_kwargs` of an MJCF model."""

    substeps: Count | None = None  # Physics steps per action. None: the nearest to 0.02 seconds.
    keyframe: str | None = None  # The start state. None: `home`, else the first, else `qpos0`.
    start_noise: NonNegative = 0.01  # The bound of the uniform noise on the start's qpos and qvel.
    control_limit: Positive | None = None  # An actuator with no ctrlrange gets ± this value.
    camera: str | None = None  # For videos and pixels. None: the first, else the default view.


class ModelEnv(Physical):
    """Observes qpos, qvel and act."""

    has_reward = False

    def __init__(self, model: mujoco.MjModel, options: ModelOptions, physics: str | None) -> None:
        if not (model.nq and model.nu):
            raise InputError(f"the model has no {'actuator' if model.nq else 'joint'}")
        _set_missing_control_ranges(model, options.control_limit)
        self.action_codec = ActionCodec.from_bounds(*model.actuator_ctrlrange.T)
        self.start_noise = options.start_noise
        self.substeps = options.substeps or max(round(CONTROL_SECONDS / model.opt.timestep), 1)
        cameras = [model.camera(index).name for index in range(model.ncam)]
        self.camera = _find_index("camera", options.camera, cameras)
        keyframes = [model.key(index).name for index in range(model.nkey)]
        default_keyframe = "home" if "home" in keyframes else None
        self.keyframe = _find_index("keyframe", options.keyframe or default_keyframe, keyframes)
        if self.keyframe is not None:
            # As the model's defaults, the keyframe's mocap poses hold in every step.
            bodies = np.flatnonzero(model.body_mocapid >= 0)
            model.body_pos[bodies] = model.key_mpos[self.keyframe].reshape(-1, 3)
            model.body_quat[bodies] = model.key_mquat[self.keyframe].reshape(-1, 4)
        is_hinge = model.jnt_type == mujoco.mjtJoint.mjJNT_HINGE
        self.angles = tuple(model.jnt_qposadr[is_hinge & (model.jnt_limited == 0)].tolist())
        super().__init__(model, physics=physics)

    def randomize(
        self, model: mujoco.MjModel, data: mujoco.MjData, rng: np.random.Generator
    ) -> None:
        if self.keyframe is not None:
            mujoco.mj_resetDataKeyframe(model, data, self.keyframe)
        offset, velocity = rng.uniform(-self.start_noise, self.start_noise, (2, model.nv))
        mujoco.mj_integratePos(model, data.qpos, offset, 1)  # Quaternions keep their unit norm.
        data.qvel += velocity
        is_clipped = (model.jnt_limited != 0) & (model.jnt_type != mujoco.mjtJoint.mjJNT_BALL)
        indices = model.jnt_qposadr[is_clipped]
        data.qpos[indices] = data.qpos[indices].clip(*model.jnt_range[is_clipped].T)

    def observe(self, view: View) -> Array:
        return jnp.hstack([view.qpos, view.qvel, view.act])

    def reward(self, view: View, action: Array, episode: Episode) -> Array:
        return jnp.float32(0)


def make_model_env(
    name: str,
    physics: str | None = None,
    source: str | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
) -> ModelEnv:
    """Loads the file `name`. `source` is the content hash that a stored run expects."""
    path = Path(name).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"{name}: no such file")
    known_keys = [f"env_kwargs.{field.name}" for field in dataclasses.fields(ModelOptions)]
    for key in sorted({f"env_kwargs.{key}" for key in env_kwargs or {}} - {*known_keys}):
        raise make_unknown_name_error("setting", key, known_keys)
    try:
        options = ModelOptions(**(env_kwargs or {}))
    except InputError as error:
        raise InputError(f"env_kwargs.{error}") from error
    try:
        ElementTree.parse(path)  # For a file that is not XML, MuJoCo also logs a warning.
        model, content_hash = mujoco.MjModel.from_xml_path(str(path)), compute_model_hash(path)
        if source not in (None, content_hash):
            raise InputError("it, or a file that it names, has changed since the run; restore it")
        env = ModelEnv(model, options, physics)
    except (InputError, ValueError, ElementTree.ParseError) as error:
        raise InputError(f"{name}: {' '.join(str(error).split())}") from error
    env.source = content_hash
    return env


def compute_model_hash(path: Path) -> str:
    """Hashes the contents of an MJCF file, its includes and its assets, and none of their paths."""
    digest = hashlib.sha256()
    for file in _iterate_model_files(path):
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return f"sha256:{digest.hexdigest()}"


def _iterate_model_files(path: Path) -> Iterator[Path]:
    """Yields `path`, and each file that a `file` attribute in it or its includes can refer to."""
    documents, elements = [path], []
    for document in documents:  # The list grows as includes are found.
        for element in ElementTree.parse(document).iter():
            roots = (path.parent, document.parent)
            elements.append((roots, element))
            if element.tag == "include":
                files = ((root / element.attrib["file"]).resolve() for root in roots)
                documents += [f for f in dict.fromkeys(files) if f.is_file() and f not in documents]
    yield from documents
    directories = [e.attrib[k] for _, e in elements for k in DIRECTORY_ATTRIBUTES if k in e.attrib]
    for roots, element in elements:
        names = [value for key, value in element.items() if key.startswith("file")]
        files = (Path(*parts) for parts in itertools.product(roots, ["", *directories], names))
        for file in filter(Path.is_file, dict.fromkeys(file.resolve() for file in files)):
            if element.tag == "model" and file.suffix == ".xml":
                yield from _iterate_model_files(file)
            elif element.tag != "include":
                yield file


def _set_missing_control_ranges(model: mujoco.MjModel, limit: float | None) -> None:
    for index in np.flatnonzero(np.ptp(model.actuator_ctrlrange, axis=1) == 0):
        if limit is None:
            name = mujoco.mj_id2name(model, mujoco.mjtObj.mjOBJ_ACTUATOR, index)
            raise InputError(
                f"actuator {name or index} has no ctrlrange to scale actions to; add one, or set "
                "env_kwargs.control_limit"
            )
        model.actuator_ctrlrange[index] = -limit, limit


def _find_index(key: str, name: str | None, names: list[str]) -> int | None:
    """Returns the index of `name` or, if that is None, 0 unless `names` is empty."""
    if name is None:
        return 0 if names else None
    if name not in names:
        raise make_unknown_name_error(f"env_kwargs.{key}", name, names)
    return names.index(name)
