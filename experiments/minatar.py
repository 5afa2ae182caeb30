"""MinAtar, wholly on the device: NCNES beside evosax's OpenES and SNES.

The peers run in this process, so it needs `pip install --no-deps gymnax evosax dotmap`.
"""

import functools

from harness import jit_with_options, measure_best_seconds

GAMES = ("Asterix", "Breakout", "Freeway", "SpaceInvaders")
STEPS, SEEDS, TEST_EPISODES = 4_000_000, (51, 52), 128
TIMED_SAMPLES, TIMED_STEPS = 344, 1000
# The standard deviation and the learning rate: the best of PEER_GRID on seed 0.
PEER_SETTINGS = {"OpenES": (0.2, 0.05), "SNES": (0.2, 1.0)}
PEER_GRID = {
    "OpenES": [(0.05, 0.01), (0.2, 0.01), (0.2, 0.05)],
    "SNES": [(0.05, 1.0), (0.2, 1.0), (1.0, 1.0)],
}


@functools.cache
def make_ncnes(game, time_limit=None, **settings):
    """With the settings that the command derives from the budget."""
    import dataclasses

    import dbcem_jax as dj

    env = dj.make_env(f"gymnax:{game}-MinAtar", time_limit=time_limit)
    return dataclasses.replace(dj.make_algorithm("ncnes", env, **settings), budget=STEPS)


def make_evosax(name, size, solution, std, learning_rate):
    import evosax.algorithms
    import optax

    if name == "SNES":
        search = evosax.algorithms.SNES(size, solution, optax.sgd(learning_rate))
        return search, search.default_params.replace(std_init=std)
    optimizer, schedule = optax.adam(learning_rate), optax.constant_schedule(std)
    search = evosax.algorithms.Open_ES(size, solution, True, optimizer, schedule)
    return search, search.default_params


def train_ncnes(algo, key):
    import jax

    first = algo.init(key)
    state = jax.lax.while_loop(lambda s: s.env_steps < STEPS, lambda s: algo.step(s)[0], first)
    return {"": algo.policy(state), ", mean": algo.policy(state.replace(selection=None))}


def train_evosax(name, algo, key, std, learning_rate):
    """Only the optimizer differs from `algo`: steps after an episode's end are not counted."""
    import jax

    import dbcem_jax as dj
    from dbcem_jax.algorithms.context import BuildContext
    from dbcem_jax.algorithms.evolution_strategy import get_rollout_batch_size
    from dbcem_jax.data.population import PopulationEvaluator
    from dbcem_jax.jax_utils.sharding import NO_AXES
    from dbcem_jax.jax_utils.tree import ravel_tree

    actor = BuildContext(algo.env, algo.config).make_actor()
    shape = dj.search.NCNES(distributions=algo.config.distributions, samples=algo.config.samples)
    size = shape.size
    batch_size = get_rollout_batch_size(algo.config, shape, actor, size, 1)
    evaluator = PopulationEvaluator(algo.env, actor, (1, 1), batch_size, NO_AXES, False, True)
    key, actor_key = jax.random.split(key)
    solution = ravel_tree(actor.init(actor_key))
    search, params = make_evosax(name, size, solution, std, learning_rate)

    def run_generation(carry):
        steps, key, state, statistics = carry
        key, ask_key, episode_key = jax.random.split(key, 3)
        vectors, state = search.ask(ask_key, state, params)
        results, statistics = evaluator.evaluate(
            lambda index: actor.build_policy(actor.unravel(vectors[index]), statistics),
            size,
            statistics,
            episode_key,
        )
        state = search.tell(key, vectors, -results.returns.ravel(), state, params)[0]
        return steps + results.env_steps.sum(), key, state, statistics

    first = 0, key, search.init(key, solution, params), algo.init(key).observation_statistics
    *_, state, statistics = jax.lax.while_loop(lambda c: c[0] < STEPS, run_generation, first)
    vectors = {"": state.mean, ", best sample": state.best_solution}
    return {k: actor.build_policy(actor.unravel(v), statistics) for k, v in vectors.items()}


def score_seeds(train_fn, env, seeds, *arguments):
    """By the suffix that names each of the final policies, its return on each seed."""
    import jax

    from dbcem_jax.data.episodes import evaluate_policy

    @jit_with_options
    def score_seed(seed):
        train_key, test_key = jax.random.split(jax.random.key(seed))
        return {
            suffix: evaluate_policy(env, policy, test_key, TEST_EPISODES).returns.mean()
            for suffix, policy in train_fn(train_key, *arguments).items()
        }

    results = list(map(score_seed, seeds))
    return {suffix: [round(float(r[suffix]), 2) for r in results] for suffix in results[0]}


def score_held_action(env):
    import jax

    from dbcem_jax.data.episodes import run_episodes

    keys, size = jax.random.split(jax.random.key(0), TEST_EPISODES), env.spaces.actions.size

    def score_action(action):
        actions = jax.nn.one_hot(jax.numpy.full(len(keys), action), size)
        return run_episodes(env, lambda *_: actions, keys).returns.mean()

    return float(jax.lax.map(score_action, jax.numpy.arange(size)).max())


def tune_peers():
    """The return of each of the peers' settings, on a seed that is not reported."""
    for name, grid in PEER_GRID.items():
        for settings in grid:
            row = {"method": name, "std": settings[0], "learning rate": settings[1]}
            for game in GAMES:
                train_fn = functools.partial(train_evosax, name, algo := make_ncnes(game))
                row[game] = score_seeds(train_fn, algo.env, [0], *settings)[""][0]
            yield row


def compare_returns():
    """The mean return after 4,000,000 steps, and each seed's."""
    from scores import format_cell

    for game in GAMES:
        algo, variant = make_ncnes(game), make_ncnes(game, diversity_weight=0)
        methods = {
            "NCNES": (functools.partial(train_ncnes, algo), ()),
            "φ = 0": (functools.partial(train_ncnes, variant), ()),
        }
        for name, settings in PEER_SETTINGS.items():
            methods[name] = functools.partial(train_evosax, name, algo), settings
        for name, (train_fn, settings) in methods.items():
            for suffix, returns in score_seeds(train_fn, algo.env, SEEDS, *settings).items():
                cell = format_cell(returns)
                yield {"game": game, "method": name + suffix, "return": cell, "seeds": returns}
        yield {"game": game, "method": "held", "return": format_cell([score_held_action(algo.env)])}


def time_generation():
    """Seconds for the first generation of 1,032 actors, beside evosax's own GymnaxProblem."""
    import jax
    from evosax.problems import GymnaxProblem
    from evosax.problems.networks import MLP

    key = jax.random.key(0)

    def time_evosax(game, algo):
        layers = (*algo.config.actor.layers, algo.env.spaces.actions.size)

        class FlatMLP(MLP):
            def apply(self, params, observation, key):
                return super().apply(params, observation.ravel(), key)

            def init(self, key, observation, action_key):
                return super().init(key, observation.ravel(), action_key)

        policy = FlatMLP(layers, output_fn=lambda scores, _: scores.argmax())
        problem = GymnaxProblem(f"{game}-MinAtar", policy, TIMED_STEPS)
        solution = policy.init(key, problem.env.reset(key, problem.env_params)[0], key)
        size = algo.config.distributions * TIMED_SAMPLES
        search, params = make_evosax("OpenES", size, solution, *PEER_SETTINGS["OpenES"])

        def run_generation(state, problem_state):
            population, state = search.ask(key, state, params)
            returns, problem_state, _ = problem.eval(key, population, problem_state)
            return search.tell(key, population, -returns, state, params)[0], problem_state

        states = search.init(key, solution, params), problem.init(key)
        return measure_best_seconds(jax.jit(run_generation), *states, repeat_count=1)

    for game in GAMES:
        algo = make_ncnes(game, TIMED_STEPS, samples=TIMED_SAMPLES)
        step_fn, state = jit_with_options(algo.step), algo.init(key)
        ours = measure_best_seconds(step_fn, state, repeat_count=1)
        theirs = time_evosax(game, algo)
        steps = int(step_fn(state)[0].env_steps)
        yield {"game": game, "steps": steps, "ours": ours, "peer": theirs, "ratio": theirs / ours}
