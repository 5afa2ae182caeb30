"""Runs an algorithm that collects whole episodes, with `step` as one program for all seeds."""

import concurrent.futures
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dbcem_jax.data.episodes import Episodes, evaluate_policy
from dbcem_jax.jax_utils.tree import tree_index
from dbcem_jax.networks.policy import Policy
from dbcem_jax.training.runner import EpisodeScores, Runner, get_evaluation_key
from dbcem_jax.types import Metrics

# Short episodes make quick iterations, so many of them share one call.
MAX_ITERATIONS_PER_CALL = 64
_CPU_EVALUATION_BATCH_COUNT = 8


class BatchRunner(Runner):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # `init` runs once. With the physics outside it, optimizing takes longer than running.
        self._init_fn = self._mesh.jit(self._init_seed, optimize=self._algo.env.engine != "mujoco")
        self._advance_fn = self._mesh.jit(self._advance_seed, donate=True)
        self._policy_fn = self._mesh.jit(self._algo.policy)
        self._evaluate_fn = self._mesh.jit(self._evaluate_seed)

    def init(self) -> None:
        states = [self._init_fn(*arguments) for arguments in self._get_init_arguments()]
        self._states = jax.block_until_ready(states)

    def restore(self, states: Any) -> None:
        self._states = self._mesh.shard(states)

    def build_zero_states(self) -> Any:
        """In the shapes that `restore` takes."""
        return self._build_zeros(self._algo.state_shapes)

    def build_zero_policies(self) -> Policy:
        return self._build_zeros(jax.eval_shape(self._algo.policy, self._algo.state_shapes))

    def get_policies(self) -> Policy:
        return self._mesh.gather(list(map(self._policy_fn, self._states)))

    def advance(self, targets: np.ndarray) -> list[Metrics]:
        batches = list(
            map(self._advance_fn, self._states, self._mesh.shard(targets.astype(np.int32)))
        )
        self._states = [batch[0] for batch in batches]
        logs, counts = self._mesh.gather([batch[1:] for batch in batches])
        return [tree_index(logs, (row, slice(count))) for row, count in enumerate(counts)]

    def start_evaluation(
        self, policies: Policy, counters: np.ndarray, is_due: np.ndarray
    ) -> concurrent.futures.Future[EpisodeScores]:
        arguments = self._mesh.shard((policies, self._seeds, counters.astype(np.int32), is_due))
        batches = [self._evaluate_fn(*batch) for batch in arguments]
        future = concurrent.futures.Future[EpisodeScores]()
        future.set_result(self._mesh.gather(batches))
        return future

    def _build_zeros(self, shapes: Any) -> Any:
        count = len(self._seeds)
        return jax.tree.map(lambda leaf: np.zeros((count, *leaf.shape), leaf.dtype), shapes)

    def _advance_seed(self, state: Any, target: jax.Array) -> tuple[Any, Metrics, jax.Array]:
        def is_unfinished(carry: tuple[Any, Metrics, jax.Array]) -> jax.Array:
            return (carry[0].env_steps < target) & (carry[2] < MAX_ITERATIONS_PER_CALL)

        def run_iteration(carry: tuple[Any, Metrics, jax.Array]) -> tuple[Any, Metrics, jax.Array]:
            state, logs, count = carry
            state, metrics = self._algo.step(state)
            return state, {k: logs[k].at[count].set(metrics[k]) for k in logs}, count + 1

        logs = {
            name: jnp.zeros(MAX_ITERATIONS_PER_CALL, value.dtype)
            for name, value in jax.eval_shape(self._algo.step, state)[1].items()
        }
        return jax.lax.while_loop(is_unfinished, run_iteration, (state, logs, jnp.int32(0)))

    def _evaluate_seed(
        self, policy: Policy, seed: jax.Array, counter: jax.Array, is_due: jax.Array
    ) -> EpisodeScores:
        def evaluate() -> EpisodeScores:
            episodes = self._run_episodes(policy, get_evaluation_key(seed, counter))
            return EpisodeScores.create(episodes, self.env.time_limit)

        zeros = jnp.zeros(self._eval_episodes, jnp.float32)
        skipped = EpisodeScores(zeros, zeros > 0, dict.fromkeys(self.env.metric_names, zeros))
        return jax.lax.cond(is_due, evaluate, lambda: skipped)

    def _run_episodes(self, policy: Policy, key: jax.Array) -> Episodes:
        devices, count = self._algo.device_group, self._eval_episodes
        if not self._algo.workload.is_device_count_invariant:
            return evaluate_policy(self.env, policy, key, count, devices)
        # A batch's size changes its rounding, so on a CPU it does not follow the device count.
        is_cpu = jax.default_backend() == "cpu"
        size = math.ceil(count / (_CPU_EVALUATION_BATCH_COUNT if is_cpu else devices.size))
        batches = devices.map(
            lambda batch: evaluate_policy(self.env, policy, jax.random.fold_in(key, batch), size),
            math.ceil(count / size),
        )
        return jax.tree.map(lambda leaf: leaf.ravel()[:count], batches)
