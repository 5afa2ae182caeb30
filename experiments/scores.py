"""Trains the cases behind docs/results.md, and prints their tables.

    python experiments/scores.py [CASE ...] [--seeds 31 32]    train; with no case, all
    python experiments/scores.py --report                      print the tables, draw the curves

Each seed is a command of its own, with an empty compilation cache, so its seconds include
start-up and compiling. On a busy machine use --untimed, which shares the cache and stores no
seconds. Runs go to runs/scores/, and their results to experiments/results/. A seed that has a
result at this commit is skipped.
"""

import argparse
import dataclasses
import importlib.metadata
import json
import math
import re
import statistics
import subprocess
from pathlib import Path

import numpy as np
import store
from harness import DBCEM, IMAGES, USER_ENVIRONMENT, open_cold_start, run_and_measure
from tabulate import tabulate

from dbcem_jax import registry
from dbcem_jax.storage.run_directory import RunDirectory

TASKS = {task.lower(): f"{task}-v4" for task in registry.TASKS}
SCORES = {"ant": 5483, "halfcheetah": 11175, "hopper": 3698, "walker2d": 5000, "swimmer": 343}
TARGETS = {"ant": 6500, "halfcheetah": 12000, "hopper": 3700, "walker2d": 6000}
TARGETS |= {"swimmer": 350, "humanoid": 7000}
BASELINES = ("td3", "ddpg", "sac", "cem-td3", "erl", "pderl", "cerl")
GAMES = ("freeway", "beamrider", "enduro")
# All have two Q networks of one size, and the same critic updates.
METHODS = {
    "dbcem-td3": "",
    "shared-critic": "--shared-critic",
    "no-actor-buffer": "--actor-buffer-size 2 --fitness-decay 0",
    "td3": "--algo td3",
    "sac": "--algo sac",
}
SHORT_RUN = "--steps 100000 --eval-every 25000"
OTHER_CASES = {
    "pendulum": "--env gym:Pendulum-v1 --steps 15000",
    "inverted-pendulum": "--env gym:InvertedPendulum-v5 --steps 50000",
    "mountain-car": "--env gym:MountainCarContinuous-v0 --steps 100000",
    "reacher": "--env gym:Reacher-v5 --steps 100000",
    "pusher": "--env gym:Pusher-v5 --steps 200000",
    "lunar-lander": "--env gym:LunarLanderContinuous-v3 --steps 100000",
    **{f"hopper-100k-{algo}": f"--env hopper {SHORT_RUN} --algo {algo}" for algo in BASELINES},
    **{f"{task}-200k": f"--env {task} --steps 200000 --eval-every 40000" for task in TASKS},
    "ant-to-score": f"--env ant --target-return {SCORES['ant']}",
    "brax-hopper": "--env brax:hopper --steps 60000 --eval-every 15000 --eval-episodes 2",
    "brax-ncnes": "--env brax:inverted_pendulum --algo ncnes --samples 344 --time-limit 200",
    "cartpole-ncnes": "--env gym:CartPole-v1 --algo ncnes",
    "swimmer-ncnes": "--env swimmer --algo ncnes --steps 1980000",
    **{
        f"{game}-ncnes": f"--env atari:{game} --algo ncnes --steps 2500000 --eval-every 500000 "
        "--eval-episodes 3"
        for game in GAMES
    },
}
CASES = {
    **{task: f"--env {task}" for task in TASKS},
    # The first 300,000 steps of a run of 1,000,000.
    **{
        f"{task}-large": f"--env {task} --preset large --steps 300000 --eval-every 50000 "
        "--anneal-steps 750000"
        for task in TASKS
    },
    **{
        f"{task}-100k-{method}": f"--env {task} {SHORT_RUN} {flags}".strip()
        for task in TASKS
        for method, flags in METHODS.items()
    },
    **OTHER_CASES,
}


def train_case(case, seed, is_timed=True):
    """Returns its manifest entry, with its evaluations."""
    commit = store.describe_provenance()["commit"]
    for run in store.get_runs(case):
        if (run["seed"], run["commit"]) == (seed, commit):
            return run
    flags, run = f"{CASES[case]} --seeds {seed}", Path("runs", "scores", f"{case}-{seed}-{commit}")
    with open_cold_start() as (_, environment):
        command = [*DBCEM, "train", *flags.split(), "--out", run]
        output, _, megabytes = run_and_measure(
            command, env=environment if is_timed else USER_ENVIRONMENT
        )
    entry = {
        "case": case,
        "seed": seed,
        "command": f"dbcem train {flags}",
        "steps": RunDirectory(run).read_config().run.steps,
        "version": importlib.metadata.version("dbcem-jax"),
        "peak_megabytes": megabytes,
        "saving_seconds": float(re.search(r"([\d.]+) s saving", output)[1]),
        "gymnasium_return": score_in_gymnasium(run, seed),
    }
    if "atari:" in flags:
        scores = subprocess.check_output(
            [*DBCEM, "eval", run, "--episodes", "30", "--json", "--which", "last"]
        )
        entry["test"] = json.loads(scores)[0]
    evaluations = RunDirectory(run).read_evaluations()
    if not is_timed:
        entry["saving_seconds"] = None
        evaluations = [dataclasses.replace(row, seconds=math.nan) for row in evaluations]
    store.add_run(entry, evaluations)
    return entry | {"evaluations": evaluations}


def score_in_gymnasium(run, seed):
    """The last policy in Gymnasium's own environment, with none of our physics or rules."""
    import gymnasium

    import dbcem_jax as dj

    name = RunDirectory(run).read_config().env.removeprefix("gym:")
    if name not in gymnasium.registry:
        return None
    env, policy, total = gymnasium.make(name), dj.load_policy(run, which="last"), 0.0
    episode_count = min(max(10_000 // env.spec.max_episode_steps, 10), 100)
    for episode in range(episode_count):
        observation, done = env.reset(seed=100 * seed + episode)[0], False
        while not done:
            observation, reward, *ends, _ = env.step(np.asarray(policy(observation))[()])
            total, done = total + float(reward), any(ends)
    return round(total / episode_count, 1)


def find_first_crossing(curves, score):
    """The mean steps and seconds of the first evaluation whose mean return reaches `score`."""
    for rows in zip(*curves, strict=False):
        if statistics.mean(row.return_mean for row in rows) >= score:
            return np.mean([(row.env_steps, row.seconds) for row in rows], axis=0).tolist()
    return None


def format_number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}"


def format_cell(values):
    if None in values:
        return ""
    each = "; ".join(format_number(value) for value in values)
    return f"**{format_number(statistics.mean(values))}** ({each})" if len(values) > 1 else each


def build_final_row(case):
    runs = store.get_runs(case)
    return {
        "case": case,
        "version": runs[0]["version"],
        "steps": f"{runs[0]['steps']:,}",
        "return": format_cell([run["evaluations"][-1].return_mean for run in runs]),
        "in Gymnasium": format_cell([run.get("gymnasium_return") for run in runs]),
    }


def build_method_rows():
    """Each task's returns are divided by its target, so that an IQM can pool the tasks."""
    from dbcem_jax.analysis.statistics import compute_interquartile_mean

    for method in METHODS:
        runs = {task: store.get_runs(f"{task}-100k-{method}") for task in TASKS}
        returns = {task: [run["gymnasium_return"] for run in runs[task]] for task in TASKS}
        if all(returns.values()):
            scaled = {task: np.array(returns[task]) / TARGETS[task] for task in TASKS}
            cells = {task: format_cell(values) for task, values in returns.items()}
            yield {"method": method, **cells, "IQM": f"{compute_interquartile_mean(scaled)[0]:.2f}"}


def print_report():
    from dbcem_jax.analysis.curves import Curve
    from dbcem_jax.analysis.plots import plot_curves

    cases = dict.fromkeys(run["case"] for run in store.read_manifest()["runs"])
    tasks = [task for task in TASKS if task in cases]
    for rows in (map(build_final_row, cases), build_method_rows()):
        print(tabulate(list(rows), "keys", "github", disable_numparse=True), end="\n\n")

    def build_curve(run):
        columns = np.array([(r.env_steps, r.seconds, r.return_mean) for r in run["evaluations"]])
        return Curve(run["case"], run["seed"], run["steps"], *columns.T)

    curves = {TASKS[t]: {"dbcem-td3": [*map(build_curve, store.get_runs(t))]} for t in tasks}
    figure = plot_curves(curves, "steps")
    for axes, task in zip(figure.axes, tasks, strict=True):
        if task in SCORES:
            axes.axhline(SCORES[task], color="gray", linestyle="--")
    figure.savefig(IMAGES / "fast.png", dpi=70)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", choices=CASES, help=", ".join(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[31, 32, 33, 34, 35])
    parser.add_argument("--report", action="store_true")
    parser.add_argument("--untimed", action="store_true")
    arguments = parser.parse_args()
    for case in [] if arguments.report else arguments.cases or CASES:
        for seed in arguments.seeds:
            train_case(case, seed, not arguments.untimed)
    if arguments.report:
        print_report()
