"""Reads `.npz` files, in OGBench's layout or D4RL's."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from exjax.data.d4rl_reader import TIMEOUT_KEYS
from exjax.errors import InputError

COLUMN_NAMES = (
    *("observations", "actions", "rewards", "next_observations", "terminals", "discrete_action"),
    *TIMEOUT_KEYS,
)
#: A file with none of these columns is in OGBench's layout.
D4RL_ONLY_NAMES = ("rewards", "next_observations", *TIMEOUT_KEYS)


def read_table(path: Path) -> dict[str, np.ndarray]:
    """Returns the columns in D4RL's layout. Pickled arrays, which can execute code, are refused."""
    try:
        with np.lib.npyio.NpzFile(path, allow_pickle=False) as file:
            # Other arrays are not read, and are listed only for the error of a missing key.
            table = {name: file[name] if name in COLUMN_NAMES else np.zeros(0) for name in file}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"not a valid .npz file of numeric arrays: {error}") from error
    if "terminals" in table and table.keys().isdisjoint(D4RL_ONLY_NAMES):
        # OGBench's `terminals` marks an episode's last row, which is only a next state.
        table |= {"timeouts": table["terminals"], "terminals": np.zeros_like(table["terminals"])}
    return table
