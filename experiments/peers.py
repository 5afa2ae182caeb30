"""Times one peer, and prints the result. benchmark.py runs it in the peers' own environment.

python experiments/peers.py FUNCTION ARGUMENTS_AS_JSON
"""

import importlib.metadata
import json
import math
import sys
import time

PACKAGES = ("sbx-rl", "stable-baselines3", "evorl-jax", "rejax", "evosax", "ale-py")
PACKAGES += ("cma", "coco-experiment")
PAPER_LAYERS, PAPER_BATCH = (400, 300), 100


def get_versions():
    return {name: importlib.metadata.version(name) for name in (*PACKAGES, "jax", "torch")}


def measure_seconds(work_fn):
    start_time = time.perf_counter()
    work_fn()
    return time.perf_counter() - start_time


def time_sbx_step(algorithm, task, steps=10_000):
    """Seconds a step at SBX's defaults, after a warm-up that covers compiling."""
    import sbx

    model = getattr(sbx, algorithm)("MlpPolicy", task, seed=0).learn(500)
    return measure_seconds(lambda: model.learn(steps, reset_num_timesteps=False)) / steps


def time_sb3_update(updates=500):
    """Seconds for a critic and an actor update of TD3, at the sizes of the `paper` preset."""
    import stable_baselines3

    model = stable_baselines3.TD3(
        "MlpPolicy",
        "HalfCheetah-v4",
        batch_size=PAPER_BATCH,
        policy_delay=1,
        policy_kwargs={"net_arch": list(PAPER_LAYERS)},
        device="cpu",
    ).learn(150)
    return measure_seconds(lambda: model.train(updates, PAPER_BATCH)) / updates


def time_rejax_step(steps=2000):
    """Seconds a step of TD3 on a pendulum, whose physics costs next to nothing."""
    import jax
    import rejax

    algo = rejax.TD3.create(
        env="Pendulum-v1",
        num_envs=1,
        total_timesteps=steps,
        eval_freq=steps,
        fill_buffer=0,
        batch_size=PAPER_BATCH,
    )
    sizes = {"hidden_layer_sizes": PAPER_LAYERS, "activation": jax.nn.relu}
    algo = algo.replace(
        actor=algo.actor.clone(**sizes),
        critic=algo.critic.clone(**sizes),
        eval_callback=lambda *_: 0.0,
    )
    train = jax.jit(algo.train).lower(jax.random.PRNGKey(0)).compile()
    return measure_seconds(lambda: jax.block_until_ready(train(jax.random.PRNGKey(0)))) / steps


def make_evorl_config(env, layers, batch, **others):
    from omegaconf import OmegaConf

    shared = {
        "env": dict(zip(("env_type", "env_name", "max_episode_steps"), env, strict=True)),
        "agent_network": {
            "norm_layer_type": "none",
            "num_critics": 2,
            "critic_hidden_layer_sizes": layers,
            "actor_hidden_layer_sizes": layers,
        },
        "optimizer": {"lr": 1e-3, "grad_clip_norm": None},
        "cov_eps": {"init": 1e-3, "final": 1e-5, "decay": 0.05},
        "checkpoint": {"enable": False},
        "pop_size": 10,
        "num_elites": 5,
        "num_learning_offspring": 5,
        "weighted_update": True,
        "rank_weight_shift": 1.0,
        "mirror_sampling": True,
        "num_envs": 1,
        "num_eval_envs": 1,
        "episodes_for_fitness": 1,
        "fitness_with_exploration": False,
        "warmup_iters": 1,
        "random_timesteps": 0,
        "actor_update_interval": 1,
        "replay_buffer_capacity": 2**17,
        "batch_size": batch,
        "discount": 0.99,
        "tau": 0.005,
        "exploration_epsilon": 0.0,
        "policy_noise": 0.2,
        "clip_policy_noise": 0.5,
        "critics_in_actor_loss": "first",
        "normalize_obs": False,
    }
    return OmegaConf.create(shared | others)


def time_evorl_step(steps=200):
    """Seconds for an update of each of CEM-RL's five actors and of their critic, on a pendulum.

    The critic's one update takes five mini-batches, so the arithmetic is that of five of ours.
    """
    import jax
    from evorl.algorithms.erl.cemrl_td3.cemrl import CEMRLWorkflow

    env = "gymnax", "Pendulum-v1", steps // 10
    config = make_evorl_config(env, PAPER_LAYERS, PAPER_BATCH, num_rl_updates_per_iter=steps)
    workflow = CEMRLWorkflow.build_from_config(config)
    state = workflow.init(jax.random.PRNGKey(0))
    for _ in range(2):
        state = jax.block_until_ready(workflow.step(state))[1]
    return measure_seconds(lambda: jax.block_until_ready(workflow.step(state))) / steps


def train_evorl_hopper(algorithm, layers, batch, steps, limit):
    """The steps and seconds at which EvoRL passes `steps` of Hopper, or `limit` seconds.

    Its critic gets a mini-batch for each step. Nothing is evaluated or saved.
    """
    start_time = time.perf_counter()
    import gymnasium
    import jax
    from evorl.algorithms.erl.cemrl_td3.cemrl_origin import CEMRLWorkflow
    from evorl.algorithms.erl.erl_td3.erl_origin import ERLWorkflow

    def in_this_process(name, vector_kwargs, vectorization_mode, **options):
        mode = {"autoreset_mode": vector_kwargs["autoreset_mode"]}
        return make_vec(name, vectorization_mode="sync", vector_kwargs=mode, **options)

    # In the peer's favour: it would spawn a process for each episode.
    make_vec, gymnasium.make_vec = gymnasium.make_vec, in_this_process
    erl = {"num_elites": 2, "warmup_iters": 0, "exploration_epsilon": 0.1}
    erl |= {"num_rl_agents": 1, "rollout_episodes": 1, "rl_exploration": True}
    erl |= {"rl_updates_mode": "iter", "rl_updates_frac": 1.0, "rl_injection_interval": 1}
    erl |= {"mut_strength": 0.1, "num_mutation_frac": 0.1, "weight_max_magnitude": 1e6}
    erl |= {"super_mut_strength": 10.0, "super_mut_prob": 0.05, "reset_prob": 0.05}
    erl |= {"vec_relative_prob": 0.0, "enable_crossover": True, "num_crossover_frac": 1.0}
    kind, own = {
        "erl": (ERLWorkflow, erl),
        "cem-td3": (CEMRLWorkflow, {"rl_updates_frac": 0.2}),
    }[algorithm]
    env = "gymnasium", "Hopper-v4", 1000
    config = make_evorl_config(env, layers, batch, num_rl_updates_per_iter=1, **own)
    workflow = kind.build_from_config(config, enable_jit=True)
    state = workflow.init(jax.random.PRNGKey(0))
    while (done := int(state.metrics.sampled_timesteps)) < steps:
        if time.perf_counter() - start_time > limit:
            break
        state = jax.block_until_ready(workflow.step(state))[1]
    return done, time.perf_counter() - start_time


def minimize_with_evosax(algorithm, population, restarts, size, seeds):
    """As `functions.compute_min_values`. With no `population`, the usual one of 4 + 3 ln D."""
    import evosax.algorithms
    import functions
    import jax
    import jax.numpy as jnp
    import optax

    def minimize(function, start, evaluations, key):
        count = population or 4 + int(3 * math.log(size))
        search = getattr(evosax.algorithms, algorithm)(count, start)
        params = search.default_params.replace(std_init=functions.INITIAL_STD)
        first = search.init(key, start, params)

        def generation(state, key):
            points, state = search.ask(key, state, params)
            values = function(points)
            state = search.tell(key, points, values, state, params)[0]
            settled = restarts & (jnp.ptp(values) <= 1e-3 * values.min() + 1e-5)
            return optax.tree.where(settled, first, state), values.min()

        keys = jax.random.split(key, evaluations // count)
        return jnp.nanmin(jax.lax.scan(generation, first, keys)[1])

    return functions.compute_min_values(minimize, size, seeds)


def minimize_with_pycma(objective, start, budget, seed):
    """IPOP-CMA-ES: each restart has twice the population, and a new random start."""
    import bbob
    import cma
    import numpy as np

    starts = iter([start, *np.random.default_rng(seed).uniform(-4, 4, (20, len(start)))])
    options = {"maxfevals": budget, "bounds": list(bbob.BOUNDS), "seed": seed, "verbose": -9}
    return cma.fmin2(objective, lambda: next(starts), bbob.SCALE, options, restarts=20)[0]


def count_pycma_targets(size, instances):
    import bbob

    return bbob.count_targets(minimize_with_pycma, size, instances)


def minimize_standard_functions_with_pycma(seeds):
    import bbob

    return bbob.minimize_standard_functions(minimize_with_pycma, seeds)


def time_evosax_generation(population, size):
    """Seconds for SNES's `ask` and `tell`: the best of three, after one that compiles."""
    import evosax.algorithms
    import jax

    key, start = jax.random.key(0), jax.numpy.zeros(size)
    search = evosax.algorithms.SNES(population, start)
    params, fitness = search.default_params, jax.random.normal(key, (population,))
    first = search.init(key, start, params)

    def generation():
        points, state = search.ask(key, first, params)
        jax.block_until_ready(search.tell(key, points, fitness, state, params))

    return min([measure_seconds(generation) for _ in range(4)][1:])


def time_torch_atari_step(game, cap, samples=6):
    """Seconds a step of a plain loop: perturb DQN's parameters, normalize them, run an episode."""
    import numpy as np
    import torch
    from ale_py.vector_env import AtariVectorEnv
    from torch import nn

    env = AtariVectorEnv(game, 1, reward_clipping=False)
    layers = [nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3, 1)]
    layers = [part for layer in layers for part in (layer, nn.ReLU())]
    head = nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, int(env.single_action_space.n))
    network = nn.Sequential(*layers, nn.Flatten(), *head)
    mean, reference = (
        nn.utils.parameters_to_vector(network.parameters()),
        torch.rand(128, 4, 84, 84),
    )

    @torch.no_grad()
    def episode(seed):
        nn.utils.vector_to_parameters(mean + 0.05 * torch.randn_like(mean), network.parameters())
        network(reference)  # What virtual batch normalisation costs, once it is folded in.
        frames = env.reset(seed=seed)[0]
        for _ in range(cap):
            frames = env.step(network(torch.from_numpy(frames) / 255).argmax(1).numpy())[0]

    return np.mean([measure_seconds(lambda s=s: episode(s)) for s in range(samples)][1:]) / cap


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
