"""What the loop needs from the compiled programs of a run."""

import abc
import concurrent.futures
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from dbcem_jax.algorithms.api import Algorithm
from dbcem_jax.config.run import RunConfig
from dbcem_jax.data.episodes import Episodes
from dbcem_jax.envs.metrics import average_metric
from dbcem_jax.jax_utils.sharding import AxisGroup
from dbcem_jax.networks.policy import Policy
from dbcem_jax.training.devices import ExecutionConfig
from dbcem_jax.training.seed_mesh import DEVICE_AXIS, SEED_AXIS, SeedMesh
from dbcem_jax.training.work_queue import WorkQueue
from dbcem_jax.types import Metrics


class EpisodeScores(NamedTuple):
    returns: Any
    is_nonfinite: Any
    metrics: Metrics

    @classmethod
    def create(cls, episodes: Episodes, time_limit: int) -> "EpisodeScores":
        return cls(episodes.compute_scores(time_limit), episodes.is_nonfinite, episodes.metrics)

    def summarize(self) -> dict[str, Any]:
        """The scores of one policy's episodes, by the field names of `Evaluation`."""
        returns, is_finite = np.asarray(self.returns, float), ~np.asarray(self.is_nonfinite)
        # An episode that ended on a non-finite value reports nothing, and so is no success.
        values = {
            k: np.where(is_finite, np.asarray(v, float), np.nan) for k, v in self.metrics.items()
        }
        means = {k: float(average_metric(k, v, np.ones_like(is_finite))) for k, v in values.items()}
        return {
            "return_mean": float(returns.mean()),
            "return_std": float(returns.std()),
            "nonfinite_episode_count": int(np.sum(~is_finite)),
            "metrics": {name: mean for name, mean in means.items() if not math.isnan(mean)},
        }


class Runner(abc.ABC):
    """Holds the seeds' states. Arguments and results are on the host, with a row for each seed."""

    def __init__(
        self,
        algo: Algorithm,
        config: RunConfig,
        execution: ExecutionConfig,
        hyperparams: Sequence[Any] = (),
    ) -> None:
        """The seeds repeat for each item of `hyperparams`, which by default has the algorithm's."""
        devices, group = execution.learner_devices, algo.device_group
        # One device runs the program of many, because another program would round differently.
        if devices.shape[1] > 1 or algo.workload.is_device_count_invariant:
            group = AxisGroup((DEVICE_AXIS,))
            if devices[0, 0].platform == "cpu":
                local_count = devices.shape[1] // jax.process_count()
                group = WorkQueue(group.axes, local_size=local_count, queue_axis=SEED_AXIS)
        self.env = algo.env.with_num_threads(execution.num_threads)
        self._algo = dataclasses.replace(algo, env=self.env, device_group=group)
        self._eval_episodes, self._execution = config.eval_episodes, execution
        runs, seed_count = hyperparams or [algo.hyperparams], len(config.seeds)
        self._seeds = np.tile(np.array(config.seeds, np.uint32), len(runs))
        self._hyperparams = jax.tree.map(lambda *v: np.float32(v).repeat(seed_count), *runs)
        self._mesh = SeedMesh(devices, len(self._seeds), execution.seed_batch_size)
        self._states: list[Any] = []

    @abc.abstractmethod
    def init(self) -> None: ...

    @abc.abstractmethod
    def restore(self, states: Any) -> None: ...

    @abc.abstractmethod
    def advance(self, targets: np.ndarray) -> list[Metrics]:
        """Steps each seed toward its target of environment steps, and returns its metrics.

        A seed that is already at its target has stopped: it must get no higher one later.
        """

    @abc.abstractmethod
    def start_evaluation(
        self, policies: Policy, counters: np.ndarray, is_due: np.ndarray
    ) -> concurrent.futures.Future[EpisodeScores]:
        """Evaluates the due policies on episodes that `counters` selects. It need not block."""

    @abc.abstractmethod
    def get_policies(self) -> Policy:
        """The current ones, stacked."""

    def read(self, select_fn: Callable[[Any], Any]) -> Any:
        return self._mesh.gather(list(map(select_fn, self._states)))

    def _get_init_arguments(self) -> list[Any]:
        # As arguments, the hyperparameters are no part of a compiled program.
        return self._mesh.shard((self._seeds, self._hyperparams))

    def _init_seed(self, seed: jax.Array, hyperparams: Any) -> Any:
        return self._algo.init_state(jax.random.split(jax.random.PRNGKey(seed))[0], hyperparams)


def get_evaluation_key(seed: jax.Array, counter: jax.Array) -> jax.Array:
    """From another stream than training's key, so that neither affects the other."""
    return jax.random.fold_in(jax.random.split(jax.random.PRNGKey(seed))[1], counter)
