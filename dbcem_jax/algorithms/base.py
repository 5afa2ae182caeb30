"""What an algorithm's `build` function returns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from dbcem_jax.algorithms.schedules import Schedule
from dbcem_jax.data.sampler import ReplaySampler
from dbcem_jax.data.segment import Actors, Rollout
from dbcem_jax.networks.policy import Policy
from dbcem_jax.types import Metrics, Params


class Workload(NamedTuple):
    """The size of an iteration, from which `train` plans devices and memory."""

    max_steps_per_iteration: int
    """The most environment steps that `init` or one `step` takes."""
    recorded_steps: int = 0
    """Steps that are in memory at once, beside the state."""
    temporary_params: int = 0
    """Parameters that are in memory at once, beside the state."""
    device_counts: Sequence[int] = (1,)
    """The sizes of `BuildContext.device_group` that one seed can use."""
    is_device_count_invariant: bool = False
    """Whether that size leaves the results unchanged, so that the devices may span hosts."""


class AlgorithmFunctions(NamedTuple):
    """An algorithm: three pure functions over a state.

    The state is a dataclass pytree with the fields `hyperparams`, `iteration` and `env_steps`. The
    last two are int32 scalars that `step` increases.
    """

    init: Callable[[jax.Array, Any], Any]
    """Maps a PRNG key and the hyperparameters to the first state."""
    step: Callable[[Any], tuple[Any, Metrics]]
    """Maps a state to the next one and scalar metrics. The state's types must not change."""
    get_policy: Callable[[Any], Policy]
    """Maps a state to the policy that the run would deliver now."""
    workload: Workload | None = None
    """By default, an iteration is taken to be one episode on one device."""
    get_population: Callable[[Any], Policy] | None = None
    """Maps a state to a policy with stacked parameters, for `dbcem diagnose`."""
    off_policy: Any = None
    """Set by `build_off_policy`, so that `train` can overlap collection and updates."""


class PhaseInputs(NamedTuple):
    """What each phase of an off-policy algorithm may read."""

    hyperparams: Any
    """With the schedules applied."""
    key: jax.Array
    """A PRNG key for this phase and iteration alone."""
    iteration: jax.Array
    sampler: ReplaySampler


class Warmup[Agent](NamedTuple):
    """With whole episodes, actors that run one episode each during `init`."""

    get_actors: Callable[[Agent, Any], Actors]
    """`(agent, hyperparams) -> actors`."""
    record_fitness: Callable[[Agent, jax.Array], Agent]
    """`(agent, fitness) -> agent`."""
    num_actors: int


class OffPolicyPhases[Agent](NamedTuple):
    """The parts of an off-policy algorithm. None touches an environment or fills the replay."""

    init: Callable[[jax.Array, Any], Agent]
    """`(key, hyperparams) -> agent`, any pytree of networks and search state."""
    get_actors: Callable[[Agent, PhaseInputs], Actors]
    """`(agent, inputs) -> actors`, the `config.num_actors` actors that collect next."""
    record_fitness: Callable[[Agent, Actors, Rollout, PhaseInputs], tuple[Agent, Metrics]]
    """`(agent, actors, rollout, inputs) -> (agent, metrics)`, which selects among those actors.

    With `overlap`, the agent was updated while they collected.
    """
    update: Callable[[Agent, jax.Array, PhaseInputs], tuple[Agent, Metrics]]
    """`(agent, round_count, inputs) -> (agent, metrics)`.

    It trains each actor for a traced number of rounds, each of `policy_delay` critic updates.
    """
    get_actor_params: Callable[[Agent], Params]
    """`(agent) -> params`, of the policy that the run would deliver now."""
    get_population: Callable[[Agent], Params] | None = None
    """`(agent) -> params`, stacked, for `dbcem diagnose`."""
    schedules: Mapping[str, Schedule] = {}
    """By hyperparameter, its value from the initial one and the progress, with `anneal`."""
    explore_fn: Callable[[jax.Array, jax.Array], jax.Array] | None = None
    """Maps actor outputs and Gaussian noise to actions in [-1, 1]. By default, tanh plus noise."""
    can_average_params: bool = False
    """Whether `get_actor_params` follows one network, so that `policy_averaging` applies."""
    actors_per_critic: int = 1
    """How many actors are trained in sequence on one critic, and so divide its updates."""
    warmup: Warmup[Agent] | None = None
    device_counts: Sequence[int] = (1,)
    """As in `Workload`."""
