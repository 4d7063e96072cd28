"""The settings that select an offline run's dataset."""

from exjax.errors import InputError
from exjax.settings import Count, Settings


class DatasetConfig(Settings):
    #: An HDF5 or .npz file, a directory or a Minari id. None generates the data, for maze2d only.
    dataset: str | None = None
    generated_steps: Count | None = None  # Size of a generated dataset. None: that of D4RL's file.

    def check_consistency(self) -> None:
        if self.dataset is not None and self.generated_steps is not None:
            raise InputError("generated_steps has no effect with a dataset")
