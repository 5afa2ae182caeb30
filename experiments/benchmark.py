"""Times us beside the peers, on this process's cores. Run it on a quiet machine.

    python experiments/benchmark.py [CASE ...]    with no case, all that have a peer
    python experiments/benchmark.py gpu           training and both engines, within ten minutes
    python experiments/benchmark.py sweep         a sweep of eight rows beside eight commands
    python experiments/benchmark.py release       the default Ant run beside that of 0.3.0
    python experiments/benchmark.py minatar       NCNES beside evosax; see minatar.py

The peers are installed from PyPI into runs/peers on first use, unless --peers names a Python that
has them. Each case prints its ratios, and stores its figures in results/manifest.json.
"""

import argparse
import io
import itertools
import os
import subprocess
import tarfile

import gpu_benchmark
import minatar
import numpy as np
import scores
import search_benchmarks
import store
from harness import (
    DBCEM,
    USER_ENVIRONMENT,
    Peers,
    get_seconds_per_step,
    jit_with_options,
    measure_best_seconds,
    open_cold_start,
    run_and_measure,
    run_training_command,
)
from tabulate import tabulate

from dbcem_jax.storage.run_directory import RunDirectory

CORES = len(os.sched_getaffinity(0))
# Each timing is a process of its own, and several may hold the GPU.
for environment in (os.environ, USER_ENVIRONMENT):
    environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")  # As the command does, for one seed.


def time_headline(peer):
    """Seconds of SBX's SAC for a million steps."""
    for task in TASKS:
        yield {"task": task, "peer": 1e6 * peer("time_sbx_step", "SAC", scores.TASKS[task])}


def time_seeds(peer):
    """Seconds for 60,000 Hopper steps of every seed in one command, with start-up and compiling."""
    for count in (1, CORES, 2 * CORES):
        rows = run_training_command(
            f"--env hopper --steps 60000 --seeds {' '.join(map(str, range(count)))}"
        )
        yield {
            "seeds": count,
            "seconds": rows[-1].seconds,
            "a step": get_seconds_per_step(rows) / count,
        }


def time_update(peer):
    """Seconds for a pair's critic and actor update with `paper`, beside SB3's TD3 and the peak."""
    import jax

    import dbcem_jax as dj

    square, key = jax.numpy.ones((2048, 2048)), jax.random.key(0)
    peak = 2 * 2048**3 / measure_best_seconds(jit_with_options(jax.numpy.matmul), square, square)

    env = dj.make_env("halfcheetah", time_limit=10)
    algo = dj.make_algorithm("dbcem-td3", env, "paper", learning_starts=0, replay_size=2**14)
    state, s = algo.init(key), algo.settings
    update_count = s.actors * env.time_limit
    loop, spaces = algo.functions.off_policy, env.spaces

    def update(state, update_count):
        return loop.phases.update(state.agent, update_count, loop.get_phase_inputs(state, key))

    seconds = measure_best_seconds(jit_with_options(update), state, update_count)
    ours = seconds / update_count / s.actors

    def count_operations(inputs, layers, outputs):
        """For one row: of a forward pass, and of its first layer."""
        widths = np.array([inputs, *layers, outputs])
        return 2 * widths[:-1] @ widths[1:], 2 * inputs * layers[0]

    actor, actor_first = count_operations(
        spaces.observation_size, s.actor_layers, spaces.actions.size
    )
    critic, critic_first = count_operations(
        spaces.observation_size + spaces.actions.size, s.critic_layers, 1
    )
    critic_update = actor + s.critic_heads * (4 * critic - critic_first)
    actor_update = 3 * actor - actor_first + 2 * critic
    flops = s.batch_size * (critic_update + actor_update) / ours
    theirs = peer("time_sb3_update")
    yield {
        "peer": theirs,
        "ours": ours,
        "ratio": theirs / ours,
        "peak GFLOP/s": peak / 1e9,
        "fraction of peak": flops / peak,
    }


def time_baselines(peer):
    """Seconds a step of td3 and sac on HalfCheetah, at the sizes and update counts of SBX's."""
    sizes = "--actor-layers 256 256 --critic-layers 256 256 --batch-size 256 --actor-batch-size 256"
    for algo in ("td3", "sac"):
        flags = f"--env halfcheetah --algo {algo} --preset paper {sizes} --learning-starts 100"
        rows = run_training_command(f"{flags} --steps 6000 --eval-every 2000 --eval-episodes 1")
        theirs = peer("time_sbx_step", algo.upper(), "HalfCheetah-v4")
        ours = get_seconds_per_step(rows)
        yield {"algo": algo, "peer": theirs, "ours": ours, "ratio": theirs / ours}


def time_evorl(peer):
    """Seconds from a cold start to 100,000 Hopper steps. EvoRL is stopped at 2.5 times ours."""
    steps, layers, batch = 100_000, (128, 128), 128
    widths = " ".join(map(str, layers))
    flags = f"--env hopper --preset paper --steps {steps} --eval-every {steps} --eval-episodes 1 "
    flags += f"--actor-layers {widths} --critic-layers {widths} --actor-norm none --interleave "
    flags += f"--batch-size {batch} --actor-batch-size {batch} --learning-starts 1 "
    flags += "--actor-activation relu --critic-activation relu --actor-learning-rate 1e-3 "
    flags += "--critic-learning-rate 1e-3 --tau 0.005 --target-actor "
    flags += "--critic-heads 2 --target-noise 0.2"  # EvoRL's ERL has only TD3's learner.
    for algo, own in (("cem-td3", ""), ("erl", "--fitness-episodes 1")):
        ours = run_training_command(f"{flags} --algo {algo} {own}")[-1].seconds
        done, theirs = peer("train_evorl_hopper", algo, layers, batch, steps, 2.5 * ours)
        yield {"algo": algo, "ours": ours, "peer": theirs, "peer's steps": done}


def time_jax_peers(peer):
    """Seconds for an update at the paper's sizes, beside rejax's TD3 and EvoRL's CEM-RL."""
    import jax

    import dbcem_jax as dj

    def make_pendulum(time_limit):
        def step(state, action):
            speed = jax.numpy.clip(
                state[1] + 0.75 * jax.numpy.sin(state[0]) + 0.15 * action[0], -8, 8
            )
            state = jax.numpy.array([state[0] + 0.05 * speed, speed, jax.numpy.cos(state[0])])
            return state, state, state[2], False

        def reset(key):
            return (jax.random.normal(key, (3,)),) * 2

        return dj.from_functions(reset, step, dj.Box.between([-2.0], [2.0]), time_limit)

    for name, theirs, time_limit in (
        ("td3", "time_rejax_step", 200),
        ("cem-td3", "time_evorl_step", 20),
    ):
        env = make_pendulum(time_limit)
        settings = {"learning_starts": 0, "replay_size": 2**14}
        if name == "cem-td3":  # EvoRL gives the critic a mini-batch for each of an actor's.
            settings |= {"interleave": True, "updates_per_step": 5.0}
        algo = dj.make_algorithm(name, env, "paper", **settings)
        state = algo.step(algo.init(jax.random.key(0)))[0]
        ours = (
            measure_best_seconds(jit_with_options(algo.step), state)
            / algo.workload.max_steps_per_iteration
        )
        theirs = peer(theirs)
        yield {"algo": name, "peer": theirs, "ours": ours, "ratio": theirs / ours}


def time_release(revision="23c8ee0", seeds=(31, 32, 33)):
    """The start of 0.3.0's default Ant run, from a clone's history, and then our whole runs."""
    with open_cold_start() as (run, environment):
        source = run.with_name("source")
        archive = subprocess.check_output(
            ["git", "archive", revision], cwd=store.RESULTS.parents[1]
        )
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(source, filter="data")
        flags = f"--env ant --seeds {seeds[0]} --steps 250000 --eval-every 50000"
        run_and_measure(
            [*DBCEM, "train", *flags.split(), "--out", run], env=environment, cwd=source
        )
        yield {
            "code": "0.3.0",
            "seed": seeds[0],
            "seconds to 250k": RunDirectory(run).read_evaluations()[-1].seconds,
        }
    for seed in seeds:
        stored = scores.train_case("ant", seed)
        rows = stored["evaluations"]
        reached = scores.find_first_crossing([rows], scores.SCORES["ant"]) or (None, None)
        yield {
            "code": "this",
            "seed": seed,
            "seconds to 250k": next(row.seconds for row in rows if row.env_steps >= 250_000),
            "steps to 5,483": reached[0],
            "seconds to it": reached[1],
            "seconds": rows[-1].seconds,
            "return": rows[-1].return_mean,
            "in Gymnasium": stored["gymnasium_return"],
        }


def time_sweep(steps=20_000):
    """Eight rows as one sweep and as eight commands in turn, each from an empty cache."""
    flags, grid = f"--env hopper --steps {steps}", {"discount": (0.99, 0.995), "tau": (0.1, 0.2)}
    options = " ".join(f"--grid {name}={','.join(map(str, v))}" for name, v in grid.items())
    commands = {
        "sweep": [f"sweep {flags} {options} --seeds 0 1"],
        "commands": [
            f"train {flags} --discount {discount} --tau {tau} --seeds {seed}"
            for discount, tau, seed in itertools.product(*grid.values(), (0, 1))
        ],
    }
    for name, lines in commands.items():
        with open_cold_start() as (run, environment):
            seconds = [
                run_and_measure([*DBCEM, *line.split(), "--out", f"{run}-{n}"], env=environment)[1]
                for n, line in enumerate(lines)
            ]
        yield {"form": name, "steps": steps, "first, s": seconds[0], "seconds": sum(seconds)}


def run_case(name, case_fn, arguments, header):
    command, rows = f"python experiments/benchmark.py {name.partition('-')[0]}", []
    for row in case_fn(*arguments):  # Stored at once, so that a later failure loses nothing.
        rows.append(row)
        store.add_benchmark({"name": name, "command": command, **header, "rows": rows})
    printed = [{k: v for k, v in row.items() if not isinstance(v, dict | list)} for row in rows]
    print(f"{case_fn.__doc__}\n{tabulate(printed, 'keys', 'github', '.6g')}\n", flush=True)


def describe_machine():
    import jax

    return {"device": jax.devices()[0].device_kind, "cores": CORES, "jax": jax.__version__}


CASES = {
    "headline": time_headline,
    "seeds": time_seeds,
    "update": time_update,
    "baselines": time_baselines,
    "evorl": time_evorl,
    "jax_peers": time_jax_peers,
    **search_benchmarks.CASES,
}
CASES_WITHOUT_PEERS = {
    "gpu": {"training": gpu_benchmark.time_training, "engines": gpu_benchmark.time_engines},
    "sweep": {"hopper": time_sweep},
    "release": {"ant": time_release},
    "minatar": {"returns": minatar.compare_returns},
    "minatar_speed": {"generation": minatar.time_generation},
    "minatar_peers": {"grid": minatar.tune_peers},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    names = [*CASES, *CASES_WITHOUT_PEERS]
    parser.add_argument("cases", nargs="*", metavar="CASE", choices=names, help=", ".join(names))
    parser.add_argument("--peers", metavar="PYTHON")
    parser.add_argument("--tasks", nargs="+", choices=scores.TASKS, default=list(scores.TASKS))
    arguments = parser.parse_args()
    TASKS, peer = arguments.tasks, None
    for name in arguments.cases or CASES:
        if name in CASES:
            peer = peer or Peers(arguments.peers)
            run_case(f"{name}-{CORES}-core", CASES[name], [peer], {"peers": peer("get_versions")})
            continue
        if name == "gpu" and describe_machine()["device"] == "cpu":
            parser.error("JAX finds no accelerator. Install the cuda or the tpu extra.")
        for part, case_fn in CASES_WITHOUT_PEERS[name].items():
            run_case(f"{name}-{part}", case_fn, [], describe_machine())
