"""End-effector control: a mocap body, welded to the wrist, is offset at every substep."""

import mujoco
import numpy as np
from mujoco.batch import Batch
from scipy.spatial.transform import Rotation

from exjax.envs.physics.c_backend import CBackend

#: The mocap body's offset, as a fraction of the translation and of the remaining rotation.
MOCAP_GAIN = 0.05
WELD = "lead"


def add_mocap_weld(spec: mujoco.MjSpec, wrist: str) -> mujoco.MjSpec:
    spec.worldbody.add_body(name=WELD, mocap=True)
    weld = spec.add_equality(
        name=WELD,
        type=mujoco.mjtEq.mjEQ_WELD,
        objtype=mujoco.mjtObj.mjOBJ_BODY,
        name1=WELD,
        name2=wrist,
    )
    weld.data[:11] = 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 1  # No anchor, no relative pose, full torque.
    return spec


def apply_rotation(quat: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Subtracts `offsets` from the z-y-z Euler angles of `quat`, keeping the nearer sign."""
    angles = Rotation.from_quat(quat, scalar_first=True).as_euler("ZYZ") - offsets
    target = Rotation.from_euler("ZYZ", angles).as_quat(scalar_first=True)
    return target * np.copysign(1, np.sum(target * quat, -1, keepdims=True))


class EndEffectorBackend(CBackend):
    """An action is a translation, three Euler-angle offsets, and g: the fingers get (g, −g)."""

    def _run_control_step(self, batch: Batch, ids: np.ndarray | None, action: np.ndarray) -> None:
        wrist, action = self._bodies[0].equality(WELD).obj2id[0], np.nan_to_num(action)
        position, quat = batch.xpos[:, wrist], batch.xquat[:, wrist]
        batch.ctrl[:, -2:] = action[:, 6:] * [1, -1]
        batch.forward(ids, mujoco.mjtStage.mjSTAGE_POS)
        rows = slice(None) if ids is None else ids
        target = quat.copy()
        target[rows] = apply_rotation(quat[rows], action[rows, 3:6])
        for _ in range(self._substeps):
            batch.mocap_pos[:, 0] = position + MOCAP_GAIN * action[:, :3]
            batch.mocap_quat[:, 0] = quat + MOCAP_GAIN * (target - quat)
            batch.step(ids)
        batch.forward(ids, mujoco.mjtStage.mjSTAGE_VEL)
