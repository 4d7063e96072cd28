"""Maps a dataset's actions to [-1, 1], and infers their bounds if no environment gives them."""

import warnings

import numpy as np

from exjax.data.hdf5_columns import iterate_chunks
from exjax.envs.spaces import ActionCodec
from exjax.errors import InputError

#: An outlier is beyond ±1, and this many widths of the central 90% of values away from them.
OUTLIER_DISTANCE = 10
#: Symmetric bounds are replaced by the values' own range if that is a smaller fraction of them.
MIN_RANGE_FRACTION = 0.25
#: Unclipped exploration noise exceeds the bounds slightly. Data of another environment has more
#: than `MAX_FAR_FRACTION` of an entry's values beyond `FAR_MAGNITUDE`, after mapping to [-1, 1].
FAR_MAGNITUDE, MAX_FAR_FRACTION = 1.5, 0.1
CLIP_TOLERANCE = 0.01  # Clipping a mapped value by less than this is not reported.


def infer_action_codec(actions: np.ndarray) -> ActionCodec:
    """Returns bounds for [step, action_size] `actions`. An entry within ±1 keeps its units."""
    return ActionCodec.from_bounds(*np.transpose([_infer_bounds(column) for column in actions.T]))


def normalize_actions(actions: np.ndarray, codec: ActionCodec, label: str) -> None:
    """Maps `codec`'s bounds to [-1, 1] in place, and clips. `label` is for warnings."""
    vector_codec = ActionCodec.from_bounds(codec.low, codec.high)
    far_counts, is_clipped = np.zeros(codec.size, int), np.zeros(len(actions), bool)
    for chunk in iterate_chunks(len(actions), 4 * codec.size):
        encoded = vector_codec.encode(actions[chunk])
        far_counts += np.sum(np.abs(encoded) > FAR_MAGNITUDE, axis=0)
        is_clipped[chunk] = np.any(np.abs(encoded) > 1 + CLIP_TOLERANCE, axis=1)
        actions[chunk] = np.clip(encoded, -1, 1)
    index = far_counts.argmax()
    if (fraction := far_counts[index] / len(actions)) > MAX_FAR_FRACTION:
        raise InputError(
            f"{fraction:.0%} of the values of action entry {index} are far outside the "
            f"environment's bounds [{codec.low[index]:g}, {codec.high[index]:g}]; set env to the "
            "dataset's environment, or to None"
        )
    if is_clipped.any():
        warnings.warn(
            f"{label}: {is_clipped.sum():,} of {len(actions):,} actions, first at step "
            f"{is_clipped.argmax():,}, are outliers and are clipped to low={codec.low}, "
            f"high={codec.high}",
            stacklevel=2,
        )


def _infer_bounds(values: np.ndarray) -> tuple[float, float]:
    if max(values.max(), -values.min()) > 1:
        # Rounding inwards excludes the extremes of a small dataset too.
        low, high = (
            np.quantile(values, level, method=method)
            for level, method in ((0.05, "higher"), (0.95, "lower"))
        )
        if (margin := OUTLIER_DISTANCE * (high - low)) > 0:
            is_inlier = (values >= low - margin) & (values <= high + margin)
            values = values[is_inlier | (np.abs(values) <= 1)]
    low, high = values.min(), values.max()
    magnitude = max(1.0, -low, high)
    is_narrow = magnitude > 1 and 0 < high - low < MIN_RANGE_FRACTION * 2 * magnitude
    return (low, high) if is_narrow else (-magnitude, magnitude)
