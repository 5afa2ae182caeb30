"""Times what the library adds to the physics and to a start. Run it on a quiet machine.

python experiments/overheads.py [rollout] [adapter] [start] [commands]
"""

import subprocess
import sys
import time

import gymnasium
import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from harness import DBCEM, jit_with_options, measure_best_seconds, open_cold_start, run_and_measure

import dbcem_jax as dj
from dbcem_jax.data.episodes import run_episodes

KEY = jax.random.key(0)


def time_rollout():
    """A training segment, with policy, noise and recording, beside `mj_step` on one thread."""
    for task in ("ant", "halfcheetah"):
        env = dj.make_env(task, "mujoco").with_num_threads(1)
        algo = dj.make_algorithm("dbcem-td3", env, replay_size=2**14, rollout_length=128)
        state = algo.init(KEY)
        arguments = state.collector, algo.functions.off_policy.get_behavior(state)
        collect = jit_with_options(algo.functions.off_policy.collect)
        segment = jax.device_get(collect(*arguments)[1].segment)
        ours, bare = (
            measure_best_seconds(collect, *arguments),
            measure_best_seconds(replay_actions, env, segment),
        )
        steps = segment.valid.size / 1e6
        print(
            f"{task}: {ours / steps:.0f} µs a step, bare {bare / steps:.0f} µs: {ours / bare:.2f}×"
        )


def replay_actions(env, segment):
    model, data, excluded = env.model, mujoco.MjData(env.model), env.num_excluded_positions
    control, done = data.ctrl, segment.terminated | segment.truncated
    for index in range(segment.valid.shape[1]):
        for step, action in enumerate(segment.action[:, index]):
            if step == 0 or done[step - 1, index]:
                mujoco.mj_resetData(model, data)
                parts = np.split(segment.observation[step, index], [model.nq - excluded])
                data.qpos[excluded:], data.qvel = parts
            control[:] = action
            mujoco.mj_step(model, data, env.simulation.frame_skip)


def time_adapter():
    """Pendulum through the adapter, beside a plain Python loop."""
    env, bare = dj.make_env("gym:Pendulum-v1"), gymnasium.make("Pendulum-v1")
    action = np.zeros(1, np.float32)

    def run_episode():
        bare.reset(seed=0)
        for _ in range(env.time_limit):
            bare.step(action)

    plain = measure_best_seconds(run_episode) / env.time_limit * 1e6
    for count in (1, 2, 30):
        run = jit_with_options(
            lambda keys: run_episodes(env, lambda *_: jnp.zeros((len(keys), 1)), keys)
        )
        ours = (
            measure_best_seconds(run, jax.random.split(KEY, count)) / env.time_limit / count * 1e6
        )
        print(
            f"{count} at once: the adapter adds {ours - plain:.1f} µs to a step of {plain:.1f} µs"
        )


def time_start():
    """From the command to the first row of iterations.csv, with nothing compiled before."""
    with open_cold_start() as (run, environment):
        table, command = run / "iterations.csv", [*DBCEM, "train", "--env", "ant", "--out", run]
        start_time = time.monotonic()
        with subprocess.Popen(command, env=environment) as process:
            while process.poll() is None and not (table.exists() and table.stat().st_size):
                time.sleep(0.05)
            print(f"ant: first iteration {time.monotonic() - start_time:.1f} s after a cold start")
            process.kill()


def time_commands():
    """Each command with an empty compilation cache, and again with a warm one."""
    lines = ["--help", "list", "train --env hopper --steps 5000 --out {run}", "resume {run}"]
    lines += ["eval {run}", "compare {run}", "plot {run} --output {run}.png"]
    lines += ["diagnose {run} --output {run}.png", "export {run} --output {run}.onnx"]
    lines += ["video {run} --output {run}.mp4 --seconds 2"]
    with open_cold_start() as (run, environment):
        for line in lines:
            cold, warm = (
                run_and_measure([*DBCEM, *line.format(run=f"{run}{n}").split()], env=environment)[1]
                for n in range(2)
            )
            print(f"dbcem {line.split()[0]}: {cold:.1f} s cold, {warm:.1f} s warm", flush=True)


if __name__ == "__main__":
    benchmarks = {
        "rollout": time_rollout,
        "adapter": time_adapter,
        "start": time_start,
        "commands": time_commands,
    }
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
