"""The accelerator benchmark, `python experiments/benchmark.py gpu`. It needs no peers.

The training commands' timeouts sum to 390 s, which leaves 210 s of ten minutes for the engines.
"""

import concurrent.futures
import time

import scores
from harness import (
    get_seconds_per_step,
    measure_best_seconds,
    open_cold_start,
    run_training_command,
)

from dbcem_jax.jax_utils.cores import get_core_count

ENGINE_TASKS = ("ant", "halfcheetah", "hopper", "humanoid")
NUM_ENVS = {"mujoco": 64, "mjx": 2048}
TIMED_VECTOR_STEPS = {"mujoco": 128, "mjx": 8}
SEED_COUNT = 16


def time_training(seeds=(31, 32, 33)):
    """Ant: seconds to the paper's score and to the end, with start-up, compiling and evaluation."""

    def measure_run(case, flags, timeout, target):
        run = directory.with_name(f"run-{time.monotonic_ns()}")
        rows = run_training_command(f"--env ant {flags}", timeout, run, environment)
        reached = scores.find_first_crossing([rows], scores.SCORES["ant"]) or (None, None)
        has_policy = any(run.glob("policy/*.npz"))
        gymnasium_return = scores.score_in_gymnasium(run, rows[0].seed) if has_policy else None
        return rows, {
            "case": case,
            "target, s": target,
            "seconds to 5,483": reached[1],
            "steps to it": reached[0],
            "seconds": rows[-1].seconds if rows else None,
            "steps": rows[-1].env_steps if rows else 0,
            "return": rows[-1].return_mean if rows else None,
            "in Gymnasium": gymnasium_return,
        }

    with open_cold_start() as (directory, environment):
        yield measure_run(f"seed {seeds[0]}, empty cache", f"--seeds {seeds[0]}", 75, 45)[1]
        for seed in seeds[1:]:
            rows, row = measure_run(f"seed {seed}, warm cache", f"--seeds {seed}", 45, 20)
            yield row
        flags = f"--env ant --seeds {' '.join(map(str, range(SEED_COUNT)))} --num-envs 16 "
        flags += "--steps 60000 --eval-every 20000 --eval-episodes 1 --learning-starts 8000"
        batch_seconds = get_seconds_per_step(run_training_command(flags, 75, None, environment))
        one_seconds = get_seconds_per_step(rows)
        yield {
            "case": f"{SEED_COUNT} seeds, 1M steps extrapolated",
            "target, s": one_seconds and 4e6 * one_seconds,
            "seconds": batch_seconds and 1e6 * batch_seconds,
        }
        flags = f"--engine mjx --seeds {seeds[0]}"
        yield measure_run(f"seed {seeds[0]}, mjx, empty cache", flags, 150, None)[1]


def time_engines():
    """Steps a second of collection, with the actors' forward passes, noise and resets."""
    import jax

    import dbcem_jax as dj

    def lower_collection(task, engine):
        settings = {"num_envs": NUM_ENVS[engine], "rollout_length": TIMED_VECTOR_STEPS[engine]}
        algo = dj.make_algorithm("td3", dj.make_env(task, engine), replay_size=1, **settings)
        with jax.default_device(jax.devices("cpu")[0]):
            state = algo.init(jax.random.PRNGKey(0))
            arguments = state.collector, algo.functions.off_policy.get_behavior(state)
        device = jax.devices("cpu" if engine == "mujoco" else None)[0]
        arguments = jax.device_put(arguments, device)
        lowered = jax.jit(
            algo.functions.off_policy.collect, compiler_options=dj.COMPILER_OPTIONS
        ).lower(*arguments)
        return executor.submit(lowered.compile), arguments

    with concurrent.futures.ThreadPoolExecutor() as executor:
        programs = {
            (task, engine): lower_collection(task, engine)
            for engine in reversed(NUM_ENVS)
            for task in reversed(ENGINE_TASKS)
        }
    for engine, num_envs in NUM_ENVS.items():
        row = {"engine": engine, "environments": num_envs, "cores": get_core_count()}
        for task in ENGINE_TASKS:
            future, (collector, behavior) = programs[task, engine]
            collect = future.result()
            for _ in range(3):  # From the initial pose into contact with the floor.
                collector = collect(collector, behavior)[0]
            step_count = num_envs * TIMED_VECTOR_STEPS[engine]
            row[task] = round(step_count / measure_best_seconds(collect, collector, behavior))
        yield row
