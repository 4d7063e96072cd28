"""Named host arrays in an Orbax directory, read and written without multi-process barriers."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore


def write_arrays(directory: Path, arrays: dict[str, np.ndarray]) -> None:
    _create_checkpointer().save(directory, arrays)


def list_arrays(directory: Path) -> list[str]:
    return list(_create_checkpointer().metadata(directory).item_metadata.keys())


def read_arrays(directory: Path, names: Sequence[str]) -> dict[str, np.ndarray]:
    if not names:
        return {}
    arguments = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in names}
    request = ocp.args.PyTreeRestore(dict.fromkeys(names, 0), arguments, partial_restore=True)
    return _create_checkpointer().restore(directory, request)


class _LocalNumpyHandler(ocp.type_handlers.NumpyHandler):
    """Writes to the directory's root OCDBT store, from any process.

    Orbax's own handler writes only in process 0, and to a per-process store. The merge of those
    stores treats the directory's path as a glob pattern, so it finds none if the path has brackets.
    """

    async def serialize(
        self, values: Sequence[np.ndarray], infos: Sequence[Any], args: Any = None
    ) -> list[Any]:
        await infos[0].await_path_creation()
        base = {"driver": "file", "path": f"{infos[0].parent_dir}/"}
        store = await tensorstore.KvStore.open({"driver": "ocdbt", "base": base})
        transaction = tensorstore.Transaction(atomic=True)

        async def write_array(name: str, value: np.ndarray) -> None:
            array = await tensorstore.open(
                {"driver": "zarr", "metadata": {"compressor": {"id": "zstd"}}},
                kvstore=store / f"{name}/",
                create=True,
                dtype=value.dtype,
                shape=value.shape,
                transaction=transaction,
            )
            await array.write(value)

        await _gather_all(map(write_array, (info.name for info in infos), values, strict=True))
        await transaction.commit_async()
        return []

    async def deserialize(self, infos: Sequence[Any], args: Any = None) -> list[np.ndarray]:
        read_batch = super().deserialize
        batches = await _gather_all(
            read_batch([info], args and [args[index]]) for index, info in enumerate(infos)
        )
        return [array for (array,) in batches]

    async def metadata(self, infos: Sequence[Any]) -> list[Any]:
        read_batch = super().metadata
        return [entry for (entry,) in await _gather_all(read_batch([info]) for info in infos)]


async def _gather_all(operations: Iterable[Awaitable[Any]]) -> list[Any]:
    """Awaits all `operations` before raising: one that outlives the loop prints a traceback."""
    results: list[Any] = await asyncio.gather(*operations, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


class _UnmergedTreeHandler(ocp.BasePyTreeCheckpointHandler):
    def finalize(self, directory: Any) -> None:
        """`_LocalNumpyHandler` leaves no per-process stores to merge."""


def _create_checkpointer() -> ocp.Checkpointer:
    process_index = jax.process_index()
    options = ocp.options.MultiprocessingOptions(
        primary_host=process_index, active_processes={process_index}
    )
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _LocalNumpyHandler()),
        (jax.Array, ocp.type_handlers.ArrayHandler()),  # Orbax logs a warning without it.
    )
    tree_handler = _UnmergedTreeHandler(
        multiprocessing_options=options, type_handler_registry=registry
    )
    handler = ocp.PyTreeCheckpointHandler(
        multiprocessing_options=options, type_handler_registry=registry, handler_impl=tree_handler
    )
    return ocp.Checkpointer(handler, multiprocessing_options=options)
