"""`make_algorithm`, and the wrapper that gives every algorithm the same public interface."""

import dataclasses
import functools
import types
from typing import Any, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from dbcem_jax.algorithms.base import AlgorithmFunctions, Workload
from dbcem_jax.algorithms.context import BuildContext, CustomParts
from dbcem_jax.algorithms.schedules import apply_optax_schedules
from dbcem_jax.config.algorithms import Config, Hyperparams, OffPolicyConfig
from dbcem_jax.config.fields import flatten_dataclass
from dbcem_jax.config.resolution import EnvProperties
from dbcem_jax.config.run import ComputingModel
from dbcem_jax.envs.base import Env, require_env
from dbcem_jax.envs.observations import Observation
from dbcem_jax.errors import InputError, make_unknown_name_error
from dbcem_jax.jax_utils.backend import has_fast_bfloat16
from dbcem_jax.jax_utils.sharding import NO_AXES, AxisGroup
from dbcem_jax.networks.policy import Policy
from dbcem_jax.registry import AlgorithmSpec, get_algorithm_spec, load_builder
from dbcem_jax.types import Metrics, Settings

_STATE_FIELDS = ("hyperparams", "iteration", "env_steps")


def make_algorithm(
    name: str | AlgorithmSpec,
    env: Env,
    preset: str = "fast",
    *,
    actor: nn.Module | None = None,
    critic: nn.Module | None = None,
    optimizer: optax.GradientTransformation | None = None,
    actor_optimizer: optax.GradientTransformation | None = None,
    critic_optimizer: optax.GradientTransformation | None = None,
    **settings: Any,
) -> "Algorithm":
    """Builds an algorithm for an environment.

    Args:
        name: A registered name, "module:attribute", or the result of `register_algorithm`.
        env: From `make_env` or one of the `from_` functions.
        preset: "fast", "large", "paper", or another that the algorithm registers.
        actor: Maps a batch of flat observations to one unbounded output per action element, or
            two for `sac`. By default, the preset's MLP.
        critic: Maps a batch of concatenated observations and actions to one output, or to
            `critic_atoms` outputs.
        optimizer: Any Optax optimizer, for both the actors and the critics. It replaces the
            whitening, AdamW and their annealing.
        actor_optimizer: The same for the actors alone.
        critic_optimizer: The same for the critics alone.
        **settings: Replace the preset's values. A hyperparameter may be an Optax schedule, which
            is called with the environment steps so far and replaces its annealing.

    Returns:
        The algorithm.

    Raises:
        InputError: A setting is unknown, out of range or without effect, or a network cannot be
            trained.
    """
    spec = name if isinstance(name, AlgorithmSpec) else get_algorithm_spec(name)
    optimizers = [_validate_optimizer(o or optimizer) for o in (actor_optimizer, critic_optimizer)]
    schedules = {key: value for key, value in settings.items() if callable(value)}
    traced_names = [field.name for field in dataclasses.fields(spec.hyperparams_type)]
    for key in schedules.keys() & spec.settings.keys() - set(traced_names):
        raise InputError(f"{key} is static, so it takes no schedule. These do: {traced_names}.")
    overrides = spec.validate(
        {key: spec.settings[key].default if key in schedules and key in spec.settings else value
         for key, value in settings.items()}
    )  # fmt: skip
    custom = CustomParts(actor, critic, optimizers[0], optimizers[1], schedules)
    algo = Algorithm(spec, preset, require_env(env), overrides, custom)
    algo.reject_unused_settings({key for key, value in overrides.items() if value is not None})
    algo.check_schedules()
    return algo


@dataclasses.dataclass(frozen=True, eq=False)
class Algorithm:
    """The result of `make_algorithm`. `init` and `step` are pure and compiled on first use."""

    spec: AlgorithmSpec
    preset: str
    env: Env
    overrides: Settings
    custom: CustomParts
    budget: int | None = None
    device_group: AxisGroup = NO_AXES
    computing_model: ComputingModel | None = None

    @jax.jit(static_argnums=0)
    def init(self, key: jax.Array, **hyperparams: ArrayLike) -> Any:
        """Creates the first state.

        Args:
            key: PRNG key, of either kind.
            **hyperparams: Replace hyperparameters. They may be traced, and are not range-checked.

        Returns:
            The state. It has `env_steps`, `iteration` and `hyperparams`.
        """
        for name in hyperparams.keys() - vars(self.hyperparams).keys():
            raise make_unknown_name_error("hyperparameter", name, vars(self.hyperparams))
        self.reject_unused_settings(set(hyperparams))
        for name in hyperparams.keys() & self.custom.schedules.keys():
            raise InputError(f"{name} has no effect, because it has a schedule.")
        values: dict[str, Any] = hyperparams
        if "action_noise" in values and hasattr(self.hyperparams, "nonterminating_noise"):
            values = {"nonterminating_noise": self.overrides.get("nonterminating_noise"), **values}
        state = self.init_state(key, dataclasses.replace(self.hyperparams, **values))
        is_fixed = "discount" in hyperparams and "adapt_discount" not in self.overrides
        return state.replace(horizon=None) if is_fixed and self.functions.off_policy else state

    @jax.jit(static_argnums=0)
    def step(self, state: Any) -> tuple[Any, Metrics]:
        """Runs one iteration.

        Args:
            state: From `init` or `step`. It is not consumed.

        Returns:
            The next state, and the iteration's scalar metrics.
        """
        if self.custom.schedules and not self.functions.off_policy:
            values = apply_optax_schedules(
                state.hyperparams, self.custom.schedules, state.env_steps
            )
            state = dataclasses.replace(state, hyperparams=values)
        state, metrics = self.functions.step(state)
        return state, {"iteration": state.iteration, "env_steps": state.env_steps, **metrics}

    def policy(self, state: Any) -> Policy:
        """Gets the policy that the run would deliver now.

        Args:
            state: From `init` or `step`.

        Returns:
            The deterministic policy. It is a copy, so it outlives a state that you donate.
        """
        return jax.tree.map(jnp.copy, self.functions.get_policy(state))

    def act(self, state: Any, observation: Observation) -> jax.Array:
        """Computes that policy's action.

        Args:
            state: From `init` or `step`.
            observation: A raw observation, or a batch of them.

        Returns:
            The action, in the environment's own units.
        """
        return self.functions.get_policy(state)(observation)

    @property
    def name(self) -> str:
        """The registered name."""
        return self.spec.name

    @property
    def settings(self) -> types.SimpleNamespace:
        """Every resolved setting, by its flat name."""
        values = flatten_dataclass(self.config) | flatten_dataclass(self.hyperparams)
        return types.SimpleNamespace(**values)

    @property
    def config(self) -> Any:
        """The static settings, in their groups."""
        return self._resolved[0]

    @property
    def hyperparams(self) -> Any:
        """The initial values of the traced settings."""
        return self._resolved[1]

    @property
    def uses_segments(self) -> bool:
        return bool(self.functions.off_policy and self.config.collection.rollout_length)

    @property
    def workload(self) -> Workload:
        return self.functions.workload or Workload(self.env.time_limit)

    @functools.cached_property
    def state_shapes(self) -> Any:
        return jax.eval_shape(self.init, jax.ShapeDtypeStruct((2,), jnp.uint32))

    @functools.cached_property
    def functions(self) -> AlgorithmFunctions:
        context = BuildContext(
            self.env, self.config, self.custom, self.budget, self.device_group, self.computing_model
        )
        functions = load_builder(self.spec.build)(context)
        if not isinstance(functions, AlgorithmFunctions):
            raise InputError(
                f"build of {self.name} returned a {type(functions).__name__}, expected "
                "dbcem_jax.AlgorithmFunctions."
            )
        for part in vars(self.custom).keys() - context.used_parts - {"schedules"}:
            if getattr(self.custom, part) is not None:
                raise InputError(f"{self.name} has no {part}. Leave that argument out.")
        return functions

    def init_state(self, key: jax.Array, hyperparams: Any) -> Any:
        hyperparams = jax.tree.map(jnp.float32, hyperparams)
        hyperparams = apply_optax_schedules(hyperparams, self.custom.schedules, jnp.int32(0))
        state = self.functions.init(key, hyperparams)
        if not all(hasattr(state, name) for name in _STATE_FIELDS):
            raise InputError(f"the state of {self.name} needs the fields {_STATE_FIELDS}.")
        return state

    def check_schedules(self) -> None:
        # At steps across the budget. A schedule may reach an exclusive bound, as a decay to 0 does.
        for name, schedule in self.custom.schedules.items():
            setting, steps = (
                self.spec.settings[name],
                np.linspace(0, self.budget or 0, 65, dtype=np.int32),
            )
            values = np.asarray(jax.vmap(schedule)(steps), np.float32)
            low = setting.bounds.get("ge", setting.bounds.get("gt", -np.inf))
            is_valid = (values >= np.float32(low)) & (values <= setting.bounds.get("le", 1e30))
            for index in np.flatnonzero(~is_valid):
                raise InputError(
                    f"the schedule of {name} gives {values[index]:g} at step {steps[index]:,}, "
                    f"outside its range {dict(setting.bounds)}."
                )

    def reject_unused_settings(self, names: set[str]) -> None:
        reasons = self.config.get_unused_settings() | self.custom.get_unused_settings()
        # Reading `functions` also validates the user's networks.
        if (loop := self.functions.off_policy) and not loop.phases.can_average_params:
            reasons["policy_averaging"] = "this algorithm's policy is not one that can be averaged"
        if loop and self.config.anneal:
            annealed = {k for k in loop.schedules if vars(self.hyperparams).get(k) is not None}
            if not annealed - reasons.keys() - self.custom.schedules.keys():
                reasons["anneal_steps"] = "your own optimizers and schedules replace all annealing"
        for name in sorted(names & reasons.keys()):
            raise InputError(f"{name} has no effect, because {reasons[name]}. Leave it out.")

    @functools.cached_property
    def _resolved(self) -> tuple[Config, Hyperparams]:
        _register_pytree(cast(Any, self.spec.hyperparams_type))
        needs_large_batch = self.env.needs_large_batch and jax.default_backend() != "cpu"
        properties = EnvProperties(
            needs_large_batch, self.env.spaces.observation_size, self.env.dt, self.env.time_limit
        )
        config, hyperparams = self.spec.resolve(
            self.preset, self.env.name, self.overrides, self.budget, properties
        )
        if isinstance(config, OffPolicyConfig) and config.update.precision == "auto":
            precision: Any = "bfloat16" if has_fast_bfloat16() else "float32"
            update = dataclasses.replace(config.update, precision=precision)
            config = dataclasses.replace(config, update=update)
        return config, hyperparams


def require_algorithm(algo: Any) -> Algorithm:
    if not isinstance(algo, Algorithm):
        raise InputError(f"algo is a {type(algo).__name__}. Make it with make_algorithm.")
    return algo


@functools.cache
def _register_pytree(hyperparams_type: Any) -> None:
    names = [field.name for field in dataclasses.fields(hyperparams_type)]
    jax.tree_util.register_dataclass(hyperparams_type, names, [])


def _validate_optimizer(optimizer: Any) -> Any:
    if isinstance(optimizer, optax.MultiSteps):
        return optimizer.gradient_transformation()
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise InputError(
            f"an optimizer must be an Optax transformation, such as optax.adam(1e-3), not "
            f"{optimizer!r}."
        )
    return optimizer
