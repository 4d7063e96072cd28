"""The parameters and the replay buffer that fine-tuning starts from."""

import functools
from typing import Any

from exjax.agents.finetuning.pretraining_replay import ReplayFineTuner
from exjax.data.buffer import Buffer
from exjax.data.extraction import extract_steps
from exjax.data.relabeling import relabel_buffer
from exjax.errors import InputError
from exjax.networks.model import remove_optimizer_state
from exjax.runs.config.experiment import Experiment, load_experiment
from exjax.runs.storage.checkpoints import CheckpointStore
from exjax.runs.storage.run_directory import RunDirectory


class PretrainedCheckpoint:
    """One step of a run: a snapshot, or the latest checkpoint."""

    def __init__(self, path: str, step: int) -> None:
        self.directory, self.step = RunDirectory(path), step

    def find_store(self, seed: int) -> tuple[CheckpointStore, str]:
        """Returns the store with the parameters of `seed`, and the prefix of their names."""
        directory = self.directory
        snapshots, checkpoints = directory.get_snapshots(seed), directory.get_checkpoints(seed)
        if self.step in snapshots.list_steps():
            return snapshots, ""
        if self.step in checkpoints.list_steps():
            return checkpoints, "agent"
        if steps := sorted({*snapshots.list_steps(), *checkpoints.list_steps()}):
            raise InputError(
                f"{directory.path} has no snapshot of seed {seed} at step {self.step}; finish "
                f"pre-training, or set pretrained_step to one of {steps}"
            )
        raise InputError(
            f"{directory.path} has no snapshot of seed {seed}, and each seed fine-tunes from its "
            f"own; it has seeds {directory.list_saved_seeds()}"
        )

    def load(self, seed: int) -> Any:
        store, prefix = self.find_store(seed)
        return store.load(self.step, remove_optimizer_state(self._source.shapes.agent), prefix)

    def load_replay(self, seed: int, experiment: Experiment) -> Buffer | None:
        """Returns the steps up to `step` that `experiment` replays, with its task's rewards.

        They come from the latest checkpoint, since a snapshot has no buffer. Returns None if that
        has none of them, or if `experiment` does not replay.
        """
        agent, checkpoints = experiment.agent, self.directory.get_checkpoints(seed)
        size = agent.pretraining_replay_size if isinstance(agent, ReplayFineTuner) else None
        if not (size and checkpoints.get_latest_step()):
            return None
        latest_step, buffer = checkpoints.read_latest(
            lambda step: (step, checkpoints.load(step, self._source.shapes.buffer, "buffer"))
        )
        # An iteration stores at most one step per environment, so no later step remains.
        later_iterations = max(latest_step - self.step, 0) // len(buffer.step_count)
        replay = extract_steps(buffer, buffer.step_count - later_iterations, size)
        if replay and (reward_function := experiment.env.reward_function):
            return relabel_buffer(replay, reward_function, f"seed {seed} of {self.directory.path}")
        return replay

    @functools.cached_property
    def _source(self) -> Experiment:
        return load_experiment(self.directory)
