"""Compares compiled MuJoCo models."""

import mujoco
import numpy as np


def serialize_model(model: mujoco.MjModel) -> bytes:
    buffer = np.zeros(mujoco.mj_sizeModel(model), np.uint8)
    mujoco.mj_saveModel(model, None, buffer)
    return buffer.tobytes()


def list_differing_fields(first: mujoco.MjModel, second: mujoco.MjModel) -> list[str]:
    """Returns the names of the arrays and options that differ, such as `opt.gravity`."""
    return [
        prefix + name
        for prefix, left, right in [("", first, second), ("opt.", first.opt, second.opt)]
        for name in dir(left)
        if isinstance(value := getattr(left, name), np.ndarray | float)
        and not np.array_equal(value, getattr(right, name))
    ]
