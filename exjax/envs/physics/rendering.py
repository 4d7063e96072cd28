"""Offscreen rendering with MuJoCo's OpenGL renderer."""

import copy
import dataclasses
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import mujoco
import numpy as np

from exjax.errors import InputError

VIDEO_SIZE = 240, 320
MAX_GEOMS = 10_000
#: The fields of `MjData` that an image depends on besides qpos.
MOCAP_FIELDS = ("mocap_pos", "mocap_quat")

#: Sets a model's lights for the qpos that is about to be drawn.
Lighting = Callable[[mujoco.MjModel, np.ndarray], None]


class OffscreenRenderer:
    """A thread-safe renderer for the camera `name`, or for the default view if that is None.

    Shadows and reflections are disabled, and so is multisampling unless `multisample` is set. These
    three take 90% of the time of software rendering.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        name: str | int | None,
        size: tuple[int, int],
        lighting: Lighting | None = None,
        multisample: bool = False,
    ) -> None:
        self._model = model = copy.copy(model)
        self._lighting, (height, width) = lighting, size
        model.vis.global_.offheight, model.vis.global_.offwidth = height, width
        model.vis.quality.shadowsize = 0
        model.vis.quality.offsamples *= multisample
        try:
            with warnings.catch_warnings(action="ignore"):
                self._gl = mujoco.GLContext(width, height)
                with self._gl.as_current():
                    self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
                    mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        except Exception as error:  # Each OpenGL library fails in its own way.
            raise InputError(
                "MuJoCo has no renderer here; without a display, set MUJOCO_GL=egl, or install "
                f"OSMesa (on Debian, libosmesa6) and set MUJOCO_GL=osmesa. Cause: {error}"
            ) from error
        weakref.finalize(self, _release_contexts, self._gl, self._context)

        self._data, self._scene = mujoco.MjData(model), mujoco.MjvScene(model, MAX_GEOMS)
        self._default_mocap = {field: getattr(self._data, field).copy() for field in MOCAP_FIELDS}
        self._scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = False
        self._scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
        self._view, self._options = mujoco.MjvCamera(), mujoco.MjvOption()
        mujoco.mjv_defaultFreeCamera(model, self._view)
        if name is not None:
            self._view.type = mujoco.mjtCamera.mjCAMERA_FIXED
            self._view.fixedcamid = model.camera(name).id
        self._options.flags[mujoco.mjtVisFlag.mjVIS_RANGEFINDER] = False
        self._viewport, self._lock = mujoco.MjrRect(0, 0, width, height), threading.Lock()

    def render_images(self, qpos: np.ndarray, **mocap: np.ndarray) -> np.ndarray:
        """Returns [pose, row, column, RGB], one image for each row of `qpos` and of `mocap`."""
        model, data, scene, viewport = self._model, self._data, self._scene, self._viewport
        images = np.empty((len(qpos), viewport.height, viewport.width, 3), np.uint8)
        # A context can be current in one thread only, and XLA calls from threads of its own.
        with self._lock, self._gl.as_current():
            for row, image in enumerate(images):
                data.qpos = qpos[row]
                for field, default in self._default_mocap.items():
                    setattr(data, field, mocap[field][row] if field in mocap else default)
                if self._lighting:
                    self._lighting(model, data.qpos)
                mujoco.mj_fwdPosition(model, data)
                categories = mujoco.mjtCatBit.mjCAT_ALL
                mujoco.mjv_updateScene(
                    model, data, self._options, None, self._view, categories, scene
                )
                mujoco.mjr_render(viewport, scene, self._context)
                mujoco.mjr_readPixels(image, None, viewport, self._context)
        return images[:, ::-1]  # OpenGL counts rows from the bottom.


@dataclasses.dataclass(frozen=True, eq=False)
class PoseRenderer:
    """A `Renderer` that draws each recorded `infos/qpos` through one of the model's cameras."""

    model: mujoco.MjModel
    camera: str | int | None
    lighting: Lighting | None = None

    def __call__(self, steps: dict[str, np.ndarray], stride: int) -> Iterator[np.ndarray]:
        camera = OffscreenRenderer(
            self.model, self.camera, VIDEO_SIZE, self.lighting, multisample=True
        )
        fields = [field for field in ("qpos", *MOCAP_FIELDS) if f"infos/{field}" in steps]
        return (
            camera.render_images(**{field: steps[f"infos/{field}"][[row]] for field in fields})[0]
            for row in range(0, len(steps["infos/qpos"]), stride)
        )


def reduce_mesh(model: mujoco.MjModel, mesh: int, cell_size: float) -> None:
    """Merges the vertices of `mesh` on a grid of `cell_size`, and drops degenerate faces."""
    vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
    _, first_indices, cell_indices = np.unique(
        vertices // cell_size, axis=0, return_index=True, return_inverse=True
    )
    start = model.mesh_faceadr[mesh]
    faces = first_indices[cell_indices][model.mesh_face[start:][: model.mesh_facenum[mesh]]]
    valid_faces = np.flatnonzero((faces != np.roll(faces, 1, axis=1)).all(1))
    rows = slice(start, start + len(valid_faces))
    model.mesh_face[rows], model.mesh_facenum[mesh] = faces[valid_faces], len(valid_faces)
    for per_face in (model.mesh_facenormal, model.mesh_facetexcoord):
        per_face[rows] = per_face[start + valid_faces]


def _release_contexts(gl: Any, context: mujoco.MjrContext) -> None:
    with gl.as_current():
        context.free()
    gl.free()
