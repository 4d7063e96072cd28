"""Checks that an agent's settings work with images, and configures its CNNs."""

from collections.abc import Mapping, Sequence

from exjax.errors import InputError
from exjax.learners.base import Learner
from exjax.networks.cnn import CNNConfig, PixelEncoderSpec
from exjax.preprocessing.observations import ObservationPreprocessor
from exjax.types import Spec


def check_pixel_support(
    spec: Spec,
    inputs: ObservationPreprocessor,
    learners: Sequence[Learner],
    vector_only_settings: Mapping[str, object],
) -> None:
    """Raises `InputError` if observations are images and a setting needs state vectors.

    `vector_only_settings` maps more such settings to values that are true if enabled.
    """
    scaling = "standardize", "use_env_statistics", "frequencies"
    settings = {f"inputs.{name}": getattr(inputs, name) for name in scaling}
    settings["a learner other than sac"] = not all(learner.supports_pixels for learner in learners)
    unsupported = [
        name for name, is_used in {**settings, **vector_only_settings}.items() if is_used
    ]
    if spec.pixels and unsupported:
        raise InputError(
            f"{', '.join(unsupported)} cannot be used with pixels; start from the config "
            "tldr_pixels or metra_pixels"
        )


def create_pixel_encoder(
    cnn: CNNConfig, spec: Spec, stack_count: int = 1
) -> PixelEncoderSpec | None:
    """Returns the spec for inputs that begin with `stack_count` frame stacks. None for vectors."""
    return PixelEncoderSpec(cnn, spec.pixels, stack_count) if spec.pixels else None
