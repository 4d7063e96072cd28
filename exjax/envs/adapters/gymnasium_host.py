"""The host side of a Gymnasium environment: resets, steps and replays batches of episodes.

A digest identifies an episode's seed, actions and observations so far. Requests and responses are
[row, word] arrays of uint32 that start with one, since each array of a callback adds to its cost.
"""

import hashlib
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from exjax.envs.adapters.gymnasium_goals import compute_success
from exjax.envs.adapters.instance_pool import InstancePool
from exjax.envs.adapters.parallel_steps import BatchStepper
from exjax.envs.spaces import DESIRED_GOAL, ActionCodec, ObservationCodec

DIGEST_WORDS = 4
DIGEST_BYTES = 4 * DIGEST_WORDS
#: The digest of an episode that has ended.
DONE_DIGEST = bytes(DIGEST_BYTES)
#: The floats that follow the observation in the response to a step.
STEP_FIELDS = "reward", "terminated", "truncated", "success", "is_cache_miss"
FALSE_WORD = bytes(4)
FLOAT32_MAX = float(np.finfo(np.float32).max)

_EMPTY_HASHER = hashlib.blake2b(digest_size=DIGEST_BYTES)
_pack_fields = struct.Struct(f"{len(STEP_FIELDS)}f").pack


class GymnasiumHost:
    def __init__(
        self, pool: InstancePool, codec: ObservationCodec, action_codec: ActionCodec
    ) -> None:
        self._pool, self._codec, self._action_codec = pool, codec, action_codec
        self._stepper = BatchStepper()
        self._has_goal = bool(codec.goal_size)
        self._is_action_array = action_codec.entries[0].shape and not action_codec.entries[0].path
        self.is_goal_hidden = self._has_goal and not codec.get_indices(DESIRED_GOAL)
        fields = np.float32([np.nan] * (codec.size + 3) + [0, 0])
        self._done_response = DONE_DIGEST + fields.tobytes()
        self._miss_response = self._done_response[:-4] + np.float32(1).tobytes()
        self.response_size = len(self._done_response) // 4

    def reset_batch(self, mask: np.ndarray, seeds: np.ndarray) -> list[np.ndarray]:
        """Returns the digests and the rows [*obs, *desired_goal] of new episodes where `mask`."""
        digests = np.zeros((len(seeds), DIGEST_WORDS), np.uint32)
        obs = np.zeros((len(seeds), self._codec.size), np.float32)
        goals = np.zeros((len(seeds), self._codec.goal_size), np.float32)
        instances, keys = [], [None] * np.count_nonzero(mask)
        try:
            for row in np.flatnonzero(mask):
                instances.append(self._pool.acquire_idle())
                digest, obs[row], raw_obs = self._reset_instance(instances[-1], seeds[row])
                digests[row] = np.frombuffer(digest, np.uint32)
                if self._has_goal:
                    goals[row] = self._codec.encode_goal(raw_obs)
            keys = [digest.tobytes() for digest in digests[mask]]
        finally:
            self._pool.release(instances, keys[: len(instances)])
        return [digests, np.hstack([obs, goals])]

    def step_batch(self, requests: np.ndarray) -> list[np.ndarray]:
        """Maps rows of [*digest, *action, is_last_step] to [*digest, *obs, *STEP_FIELDS]."""
        rows = _split_rows(requests)
        instances = self._pool.acquire_cached([row[:DIGEST_BYTES] for row in rows])
        return [self._compute_responses(requests, rows, instances, self._miss_response)]

    def replay_batch(
        self, requests: np.ndarray, seeds: np.ndarray, times: np.ndarray, actions: np.ndarray
    ) -> list[np.ndarray]:
        """Like `step_batch`, but replays each episode first, and aborts it if that differs."""
        rows, instances = _split_rows(requests), [None] * len(requests)
        try:
            for index, row in enumerate(rows):
                if not row.startswith(DONE_DIGEST):
                    instances[index] = instance = self._pool.acquire_idle()
                    digest = self._replay_episode(
                        instance, seeds[index], actions[index, : times[index]]
                    )
                    if digest != row[:DIGEST_BYTES]:
                        instances[index] = None
                        self._pool.release([instance], [None])
        except BaseException:
            self._pool.release(instances, [None] * len(instances))
            raise
        return [self._compute_responses(requests, rows, instances, self._done_response)]

    def release_digests(self, digests: np.ndarray) -> None:
        instances = self._pool.acquire_cached(_split_rows(digests))
        self._pool.release(instances, [None] * len(instances))

    def _compute_responses(
        self, requests: np.ndarray, rows: list[bytes], instances: list[Any], miss_response: bytes
    ) -> np.ndarray:
        """Steps and releases `instances`, which have None for ended and uncached episodes."""
        actions = requests.view(np.float32)[:, DIGEST_WORDS:-1]
        digests: list[bytes | None] = [None] * len(rows)
        try:
            invalid_rows = _find_non_finite_rows(actions)
            if None not in instances and not invalid_rows:
                digests, responses = self._step_instances(instances, rows, actions)
            else:
                responses = [
                    miss_response
                    if instance is None and not row.startswith(DONE_DIGEST)
                    else self._done_response
                    for instance, row in zip(instances, rows, strict=True)
                ]
                cached_rows = {i for i, instance in enumerate(instances) if instance is not None}
                if live := sorted(cached_rows.difference(invalid_rows)):
                    results = self._step_instances(
                        [instances[i] for i in live], [rows[i] for i in live], actions[live]
                    )
                    for index, digest, response in zip(live, *results, strict=True):
                        digests[index], responses[index] = digest, response
        finally:
            self._pool.release(instances, digests)
        return np.frombuffer(b"".join(responses), np.uint32)

    def _replay_episode(self, instance: Any, seed: np.ndarray, actions: np.ndarray) -> bytes | None:
        digest = self._reset_instance(instance, seed)[0]
        for action in actions:
            row = digest + action.tobytes() + FALSE_WORD
            (next_digest,), _ = self._step_instances([instance], [row], action[None])
            if next_digest is None:
                return None
            digest = next_digest
        return digest

    def _reset_instance(self, instance: Any, seed: np.ndarray) -> tuple[bytes, np.ndarray, Any]:
        raw_obs = instance.reset(seed=int(seed))[0]
        obs = self._encode_observations([raw_obs])[0]
        return _compute_digest(seed.tobytes() + obs.tobytes()), obs, raw_obs

    def _step_instances(
        self, instances: Sequence[Any], rows: Sequence[bytes], actions: np.ndarray
    ) -> tuple[list[bytes | None], list[bytes]]:
        """Returns each instance's next digest, or None if its episode ended, and its response."""
        decode = self._action_codec.decode
        results = self._stepper.step(
            instances, decode(actions) if self._is_action_array else [*map(decode, actions)]
        )
        vectors = self._encode_observations([result[0] for result in results])
        vectors = vectors.astype(np.float32, copy=False)
        invalid_rows, obs_rows = _find_non_finite_rows(vectors), _split_rows(vectors)

        digests: list[bytes | None] = []
        responses = []
        for index, (obs, reward, terminated, truncated, info) in enumerate(results):
            row = rows[index]
            truncated = truncated or row[-4:] != FALSE_WORD
            success = compute_success(instances[index], obs, info) if self._has_goal else 0.0
            reward = reward.item() if type(reward) is np.ndarray else float(reward)
            is_stable = abs(reward) <= FLOAT32_MAX and index not in invalid_rows
            if is_stable and not (terminated or truncated):
                values = obs_rows[index] + _pack_fields(reward, 0.0, 0.0, success, 0.0)
                # The digest omits `success` and `is_cache_miss`.
                digests.append(digest := _compute_digest(row[:-4] + values[:-8]))
                responses.append(digest + values)
                continue
            # A state does not show a hidden goal, so reaching one does not make it terminal.
            if terminated and self.is_goal_hidden and success > 0:
                terminated, truncated = False, True
            fields = reward if is_stable else np.nan, bool(terminated), bool(truncated), success, 0
            digests.append(None)
            responses.append(DONE_DIGEST + obs_rows[index] + _pack_fields(*fields))
        return digests, responses

    def _encode_observations(self, observations: Sequence[Any]) -> np.ndarray:
        """Returns [row, obs_size], in the common dtype of the entries."""
        parts = []
        for entry in self._codec.entries:
            values = observations
            for key in entry.path:
                values = [value[key] for value in values]
            array = np.array(values, entry.dtype)
            if entry.category_counts:
                array = entry.flatten(array.reshape(len(values), *entry.shape)).astype(entry.dtype)
            parts.append(array.reshape(len(values), entry.size))
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


def _find_non_finite_rows(array: np.ndarray) -> Sequence[int]:
    is_finite = np.isfinite(array)
    if 0 not in is_finite.tobytes():  # For small arrays, this is several times as fast as `all`.
        return ()
    return np.flatnonzero(~is_finite.all(1)).tolist()


def _split_rows(array: np.ndarray) -> list[bytes]:
    data = array.tobytes()
    if len(array) == 1:
        return [data]
    size = len(data) // len(array)
    return [data[start : start + size] for start in range(0, len(data), size)]


def _compute_digest(message: bytes) -> bytes:
    hasher = _EMPTY_HASHER.copy()
    hasher.update(message)
    return hasher.digest()
