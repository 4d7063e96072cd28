"""Per-seed metric writers: TensorBoard always, and Weights & Biases if configured."""

import time
from pathlib import Path
from typing import Any, Protocol


class MetricWriter(Protocol):
    def add_scalar(self, name: str, value: float, step: int, /) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


class TensorBoardWriter:
    """Writes in the calling thread: `SummaryWriter.flush` does not wait for its own queue."""

    def __init__(self, directory: Path, saved_step: int) -> None:
        # tensorboardX takes seconds to import where PyTorch is installed.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import SessionLog

        directory.mkdir(parents=True, exist_ok=True)
        # The suffix prevents overwriting an event file created in the same second.
        self._writer = EventsWriter(str(directory / "events"), f".{time.time_ns()}")
        # This event makes TensorBoard discard earlier events after `saved_step`.
        self._write_event(saved_step + 1, session_log=SessionLog(status=SessionLog.START))

    def add_scalar(self, name: str, value: float, step: int) -> None:
        from tensorboardX.summary import scalar

        self._write_event(step, summary=scalar(name, value))

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _write_event(self, step: int, **fields: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._writer.write_event(Event(wall_time=time.time(), step=step, **fields))


class WandbWriter:
    """Writes one W&B run per seed. A resumed seed continues its W&B run."""

    def __init__(self, directory: Path, seed: int, config: dict[str, Any], run_id: str) -> None:
        import wandb

        name = f"{directory.name}/seed_{seed}"
        self._run = wandb.init(
            project=config["wandb_project"],
            id=f"{run_id}-{seed}",
            name=name,
            group=directory.name,
            config=config | {"seed": seed},
            dir=directory,
            resume="allow",
            reinit="create_new",
        )

    def add_scalar(self, name: str, value: float, step: int) -> None:
        self._run.log({name: value}, step=step)

    def flush(self) -> None:
        """W&B uploads in the background, so there is nothing to flush."""

    def close(self) -> None:
        self._run.finish()
