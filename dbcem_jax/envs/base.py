"""What every environment offers: pure `reset` and `step`, and a description of its spaces."""

import abc
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax.typing import ArrayLike

from dbcem_jax.config.fields import validate_settings
from dbcem_jax.config.run import DEFAULT_TIME_LIMIT, EnvConfig
from dbcem_jax.envs.observations import Observation
from dbcem_jax.envs.spaces import Spaces
from dbcem_jax.envs.validation import convert_metrics, convert_scalar
from dbcem_jax.errors import InputError

type ActionFn = Callable[[Observation], jax.Array]


class Timestep(struct.PyTreeNode):
    """The outcome of one action. At an episode's end, `observation` is the true final one."""

    observation: Observation
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    metrics: Mapping[str, jax.Array] = struct.field(default_factory=dict)
    """Numbers such as "is_success". Their values at the last step of each episode are logged."""


class EnvState(struct.PyTreeNode):
    inner: Any
    steps: jax.Array


class Rendering(NamedTuple):
    step_seconds: float
    render_fns: Iterator[Callable[[], np.ndarray]]
    """For each step, a function that renders it. Skipped frames cost nothing."""


class Env(abc.ABC):
    """One environment; `vmap` makes a batch. It never resets itself.

    A subclass sets `spaces` and implements `reset_env` and `step_env`. This class adds the time
    limit.
    """

    spaces: Spaces
    time_limit: int = DEFAULT_TIME_LIMIT
    name: str | None = None
    """What `make_env` needs to build this environment again."""
    engine: str | None = None
    dt: float | None = None
    """The simulated seconds of a step, if known. They set the default discount."""
    is_time_limit_inferred: bool = False
    is_thread_safe: bool = True
    """Whether several devices of a host may step it at once."""
    num_workers: int = 0
    """The processes that step it, if this one does not."""

    @functools.cached_property
    def metric_names(self) -> tuple[str, ...]:
        # The keys of `Timestep.metrics`. An adapter sets this where tracing a step is slow.
        def get_metrics(key: jax.Array) -> Any:
            action = self.spaces.actions.denormalize_action(jnp.zeros(self.spaces.actions.size))
            return self.step(self.reset(key)[0], action)[1].metrics

        return tuple(jax.eval_shape(get_metrics, jax.random.PRNGKey(0)))

    @property
    def runs_on_host(self) -> bool:
        # Whether a step calls host code, so that it is cheapest in a program compiled for the CPU.
        return False

    @property
    def evaluates_on_host(self) -> bool:
        return self.runs_on_host

    @property
    def needs_large_batch(self) -> bool:
        # Whether a step on an accelerator takes milliseconds for any number of environments.
        return False

    @abc.abstractmethod
    def reset_env(self, key: jax.Array) -> tuple[Any, Observation]:
        """Starts an episode. A subclass implements it.

        Args:
            key: PRNG key.

        Returns:
            Any pytree as the state, and the first observation.
        """

    @abc.abstractmethod
    def step_env(self, state: Any, action: jax.Array, active: jax.Array) -> tuple[Any, Timestep]:
        """Takes one action. A subclass implements it.

        Args:
            state: From `reset_env` or `step_env`.
            action: In the environment's own units.
            active: If false, the result is ignored and may be anything.

        Returns:
            The next state and the timestep.
        """

    def reset(self, key: jax.Array) -> tuple[EnvState, Observation]:
        """Starts an episode.

        Args:
            key: PRNG key.

        Returns:
            The state and the first observation.
        """
        return _reset(self, key)

    def step(
        self, state: EnvState, action: ArrayLike, active: ArrayLike = True
    ) -> tuple[EnvState, Timestep]:
        """Takes one action. It never resets.

        Args:
            state: From `reset` or `step`.
            action: In the environment's own units.
            active: False lets the finished episodes of a batch skip the work.

        Returns:
            The next state and the timestep.
        """
        return _step(self, state, jnp.asarray(action), active)

    def render_episode(self, action_fn: ActionFn, camera: str | None) -> Rendering:
        """Runs one episode for `dbcem video`. A subclass may implement it.

        Args:
            action_fn: Maps a raw observation to an action.
            camera: The name that the user gave, or None.

        Returns:
            The seconds per step, and an iterator with a function per step that gives its image.
        """
        raise InputError(
            "this environment cannot be rendered. Video needs a MuJoCo model, or a Gymnasium "
            "environment with the render mode rgb_array."
        )

    def close(self) -> None:  # noqa: B027
        """Releases host resources. They are acquired again if the environment is used."""

    def reset_env_where(
        self, mask: jax.Array, state: Any, key: jax.Array
    ) -> tuple[Any, Observation]:
        # A new episode if `mask` is set, else `state` and an arbitrary observation.
        initial_state, observation = self.reset_env(key)
        return optax.tree.where(mask, initial_state, state), observation

    def get_user_code(self) -> Any:
        # The objects that define its behavior, for the identity of an experiment.
        return self

    def with_num_threads(self, num_threads: int) -> Self:
        return self

    def with_engine(self, engine: str) -> Self:
        raise InputError("this environment has no choice of physics engine. Leave it on auto.")

    def with_fastest_engine(self, step_count: int, num_envs: int | None) -> Self:
        # Resolves engine="auto". `num_envs` is None if the user left it open.
        return self

    def with_stored_engine(self, engine: str) -> Self:
        return self

    def get_evaluation_env(self) -> "Env":
        # The same task, in the form that runs a few whole episodes soonest.
        return self

    def with_time_limit(self, time_limit: int) -> Self:
        # Episodes of at most so many steps.
        return self.replace(time_limit=min(time_limit, self.time_limit))

    def replace_time_limit(self, time_limit: int) -> Self:
        # Unlike `with_time_limit`, it may also lengthen episodes.
        time_limit = validate_settings({"time_limit": time_limit}, EnvConfig)["time_limit"]
        return self.replace(time_limit=time_limit, is_time_limit_inferred=False)

    def with_stored_encoding(self, stored: Spaces) -> Self:
        # Flattens observations as a stored policy expects.
        if differences := self.spaces.find_differences(stored):
            raise InputError(
                f"the environment does not fit the policy: {'; '.join(differences)}. Use the "
                "original environment, or start a new run."
            )
        encoding = {name: getattr(stored, name) for name in ("one_hot_parts", "privileged_parts")}
        return self.replace(spaces=dataclasses.replace(self.spaces, **encoding))

    def replace(self, **attributes: Any) -> Self:
        env = copy.copy(self)
        vars(env).update(attributes)
        return env


def require_env(env: Any) -> Env:
    if not isinstance(env, Env):
        raise InputError(
            f"env is a {type(env).__name__}. Make it with make_env, or adapt it with "
            "from_gymnasium, from_brax, from_gymnax, from_mujoco or from_functions."
        )
    return env


@jax.jit(static_argnums=0)
def _reset(env: Env, key: jax.Array) -> tuple[EnvState, Observation]:
    inner, observation = env.reset_env(key)
    return EnvState(inner, jnp.int32(0)), observation


@jax.jit(static_argnums=0)
def _step(
    env: Env, state: EnvState, action: jax.Array, active: jax.Array
) -> tuple[EnvState, Timestep]:
    inner, timestep = env.step_env(state.inner, action, active)
    steps = state.steps + 1
    return EnvState(inner, steps), Timestep(
        timestep.observation,
        convert_scalar("the reward", timestep.reward, jnp.float32),
        convert_scalar("terminated", timestep.terminated, bool),
        jnp.logical_or(timestep.truncated, steps >= env.time_limit),
        convert_metrics(timestep.metrics),
    )
