"""Runs an algorithm in segments, with the collector and the learner as separate programs.

They may be on different devices. Each segment, one array goes to the collector (the behavior, and
the metrics for the log) and one comes back (the rollout). The phases are those of `algo.step`, so
the results do not depend on whether they run concurrently.
"""

import concurrent.futures
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dbcem_jax.algorithms.off_policy import OffPolicyLoop, OffPolicyState
from dbcem_jax.data.collector import CollectorState
from dbcem_jax.data.episodes import evaluate_policy
from dbcem_jax.jax_utils.tree import pack_tree, unpack_tree, unwrap_keys, wrap_keys
from dbcem_jax.networks.policy import Policy
from dbcem_jax.training.runner import EpisodeScores, Runner, get_evaluation_key
from dbcem_jax.training.seed_mesh import SeedMesh
from dbcem_jax.types import Metrics

# A fixed length lets the collector be compiled before the metrics are known.
_METRIC_WORD_COUNT = 64


class OverlappedRunner(Runner):
    """The seeds of a batch step together, so a seed that has stopped is kept as a host copy."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._phases: OffPolicyLoop = self._algo.functions.off_policy
        execution, sizes = self._execution, (len(self._seeds), self._mesh.batch_size)
        self._collector_mesh = SeedMesh(execution.collector_devices, *sizes)
        self._evaluation_mesh = SeedMesh(execution.evaluation_devices, *sizes)
        self._executor = concurrent.futures.ThreadPoolExecutor(8)
        self._programs: dict[Callable[..., Any], concurrent.futures.Future[Any]] = {}
        self._shapes: dict[str, Any] = {}
        """Of the packed and unwrapped trees, recorded while they are traced."""
        self._collectors: list[CollectorState] = []
        self._messages: list[jax.Array] = []
        self._collector_messages: list[jax.Array] = []
        self._env_steps = np.zeros(len(self._seeds), np.int64)
        self._stopped: dict[int, tuple[OffPolicyState, Policy]] = {}
        self._metric_word_count = _METRIC_WORD_COUNT + len(self.env.metric_names)

    def init(self) -> None:
        self._compile_programs()
        self._states = [self._call(self._init_learner, *a) for a in self._get_init_arguments()]
        self._start(None)

    def restore(self, states: OffPolicyState) -> None:
        """If `states.collector` is None, every environment starts a new episode."""
        self._compile_programs()
        self._states = self._mesh.shard(states.replace(collector=None))
        self._env_steps[:] = states.env_steps
        self._start(states.collector)

    def read(self, select_fn: Callable[[Any], Any]) -> Any:
        rows = self._mesh.gather([select_fn(self._get_state(b)) for b in range(len(self._states))])
        return _replace_rows(rows, {row: select_fn(s) for row, (s, _) in self._stopped.items()})

    def get_policies(self) -> Policy:
        rows = self._mesh.gather([self._call(self._algo.policy, state) for state in self._states])
        return _replace_rows(rows, {row: policy for row, (_, policy) in self._stopped.items()})

    def advance(self, targets: np.ndarray) -> list[Metrics]:
        size, step_count = self._mesh.batch_size, self._algo.workload.max_steps_per_iteration
        is_active = self._env_steps < targets
        logs: dict[int, list[Metrics]] = {row: [] for row in np.flatnonzero(is_active).tolist()}
        batches = sorted({row // size for row in logs})
        for row in np.flatnonzero(~is_active).tolist():
            if row // size in batches and row not in self._stopped:
                self._stopped[row] = self._copy_row(*divmod(row, size))
        while logs and np.all(self._env_steps < targets, where=is_active):
            messages = {batch: self._run_iteration(batch) for batch in batches}
            for row, log in logs.items():
                words = messages[row // size][row % size, -self._metric_word_count :]
                log.append(unpack_tree(words, self._shapes["metrics"]))
            self._env_steps += is_active * step_count
        empty: Any = {"env_steps": np.zeros(0, np.int32)}
        return [
            jax.tree.map(lambda *values: np.array(values), *logs[row]) if row in logs else empty
            for row in range(len(targets))
        ]

    def start_evaluation(
        self, policies: Policy, counters: np.ndarray, is_due: np.ndarray
    ) -> concurrent.futures.Future[EpisodeScores]:
        mesh = self._evaluation_mesh
        batches = mesh.shard((policies, self._seeds, counters.astype(np.int32)))

        def run_episodes() -> EpisodeScores:
            return mesh.gather([self._call(self._evaluate, *batch) for batch in batches])

        future = self._executor.submit(run_episodes)
        if not self._execution.is_evaluation_concurrent:
            future.result()
        return future

    def _get_state(self, batch: int) -> OffPolicyState:
        return self._states[batch].replace(collector=self._collectors[batch])

    def _copy_row(self, batch: int, index: int) -> tuple[OffPolicyState, Policy]:
        rows = self._get_state(batch), self._call(self._algo.policy, self._states[batch])
        return jax.tree.map(lambda leaf: np.asarray(leaf)[index, None].copy(), rows)

    def _start(self, collectors: CollectorState | None) -> None:
        mesh = self._collector_mesh
        if collectors is None:
            keys = [jax.device_put(state.key, mesh.sharding) for state in self._states]
            self._collectors = [self._call(self._init_collector, key) for key in keys]
        else:
            self._collectors = mesh.shard(collectors)
        self._messages = [self._call(self._build_message, state) for state in self._states]
        self._collector_messages = jax.device_put(self._messages, mesh.sharding)
        for phase_fn in (
            self._collect,
            self._learn_during_collection,
            self._learn_after_collection,
        ):
            self._programs[phase_fn].result()

    def _run_iteration(self, batch: int) -> np.ndarray:
        """Returns the learner's next message, on the host."""

        def collect() -> jax.Array:
            self._collectors[batch], rollout = self._call(
                self._collect, self._collectors[batch], self._collector_messages[batch]
            )
            return jax.device_put(rollout.block_until_ready(), self._mesh.sharding)

        # A loop with a traced bound blocks the thread that launches it, even on a GPU.
        rollout = self._executor.submit(collect)
        if not self._execution.is_collection_concurrent:
            rollout.result()
        state, metrics = self._call(self._learn_during_collection, self._states[batch])
        self._states[batch], self._messages[batch] = self._call(
            self._learn_after_collection, state, metrics, self._messages[batch], rollout.result()
        )
        message = jax.device_put(self._messages[batch], self._collector_mesh.sharding)
        self._collector_messages[batch] = message
        return jax.device_get(message)

    def _call(self, seed_fn: Callable[..., Any], *arguments: Any) -> Any:
        return self._programs[seed_fn].result()(*arguments)

    def _compile_programs(self) -> None:
        """Traces the programs in sequence, and compiles them in parallel."""
        if self._programs:
            return

        def start_compiling(
            mesh: SeedMesh, seed_fn: Callable[..., Any], *arguments: Any, **options: bool
        ) -> Any:
            shapes = jax.tree.map(
                lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=mesh.sharding), arguments
            )
            lowered = mesh.jit(seed_fn, **options).lower(*shapes)
            self._programs[seed_fn] = self._executor.submit(lowered.compile)
            return lowered.out_info

        learner, collector = self._mesh, self._collector_mesh
        seeds, hyperparams = self._get_init_arguments()[0]
        state = start_compiling(learner, self._init_learner, seeds, hyperparams, optimize=False)
        _, metrics = start_compiling(learner, self._learn_during_collection, state, donate=True)
        message = start_compiling(learner, self._build_message, state, optimize=False)
        envs = start_compiling(collector, self._init_collector, state.key, optimize=False)
        _, rollout = start_compiling(collector, self._collect, envs, message, donate=True)
        start_compiling(
            learner, self._learn_after_collection, state, metrics, message, rollout, donate=True
        )
        policy = start_compiling(learner, self._algo.policy, state, optimize=False)
        start_compiling(self._evaluation_mesh, self._evaluate, policy, seeds, state.env_steps)

    def _init_learner(self, seed: jax.Array, hyperparams: Any) -> Any:
        return self._init_seed(seed, hyperparams).replace(collector=None)

    def _init_collector(self, key: jax.Array) -> CollectorState | None:
        """Between programs its typed PRNG keys are unwrapped, so that it can be saved."""
        return unwrap_keys(self._record_shapes("collector", self._phases.init_collector(key)))

    def _build_message(self, state: OffPolicyState, metrics: Metrics | None = None) -> jax.Array:
        behavior = self._pack("behavior", self._phases.get_behavior(state))
        words = jnp.zeros(0, jnp.uint32) if metrics is None else self._pack("metrics", metrics)
        padding = 0, self._metric_word_count - len(words)
        return jnp.concatenate([behavior, jnp.pad(words, padding)])

    def _collect(self, collector: Any, message: jax.Array) -> tuple[Any, jax.Array]:
        behavior = unpack_tree(message, self._shapes["behavior"])
        collector = wrap_keys(collector, self._shapes["collector"])
        collector, rollout = self._phases.collect(collector, behavior)
        return unwrap_keys(collector), self._pack("rollout", rollout)

    def _learn_during_collection(self, state: OffPolicyState) -> tuple[OffPolicyState, Metrics]:
        return self._phases.learn_during_collection(state)

    def _learn_after_collection(
        self, state: OffPolicyState, metrics: Metrics, message: jax.Array, rollout: jax.Array
    ) -> tuple[OffPolicyState, jax.Array]:
        state, later_metrics = self._phases.learn_after_collection(
            state,
            unpack_tree(message, self._shapes["behavior"]),
            unpack_tree(rollout, self._shapes["rollout"]),
        )
        return state, self._build_message(state, metrics | later_metrics)

    def _evaluate(self, policy: Policy, seed: jax.Array, counter: jax.Array) -> EpisodeScores:
        env = self.env.get_evaluation_env().with_num_threads(self._execution.num_threads)
        key = get_evaluation_key(seed, counter)
        episodes = evaluate_policy(env, policy, key, self._eval_episodes)
        return EpisodeScores.create(episodes, env.time_limit)

    def _pack(self, name: str, tree: Any) -> jax.Array:
        return pack_tree(self._record_shapes(name, tree))

    def _record_shapes[T](self, name: str, tree: T) -> T:
        self._shapes[name] = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), tree)
        return tree


def _replace_rows[T](tree: T, trees_by_row: dict[int, T]) -> T:
    def replace(leaf: np.ndarray, *rows: np.ndarray) -> np.ndarray:
        leaf = leaf.copy()
        leaf[list(trees_by_row)] = np.concatenate(rows)
        return leaf

    return jax.tree.map(replace, tree, *trees_by_row.values()) if trees_by_row else tree
