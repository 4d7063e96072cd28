"""The `minari` extra installs the readers of Minari's PyArrow formats."""

import numpy as np
import pytest

import exjax

minari = pytest.importorskip("minari")


@pytest.mark.parametrize("data_format", ["arrow", "parquet"])
def test_pyarrow_dataset_loads(tmp_path, data_format):
    from gymnasium.spaces import Box
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    space, values = Box(-1, 1, (2,)), np.linspace(0, 1, 12, dtype=np.float32).reshape(6, 2)
    storage = MinariStorage.new(tmp_path / "data", space, space, data_format=data_format)
    storage.update_metadata({"dataset_id": "test-v0", "minari_version": minari.__version__})
    episode = EpisodeBuffer(
        observations=values,
        actions=-values[1:],
        rewards=[1.0] * 5,
        terminations=[False] * 5,
        truncations=[False] * 4 + [True],
        infos={},
    )
    storage.update_episodes([episode])
    steps = exjax.load_dataset(tmp_path).steps
    np.testing.assert_array_equal(steps.action[0], -values[1:])
