"""Runs the DBCEM-TD3 paper's experiments, and writes its tables and figures.

    python experiments/reproduce.py [ITEM ...] [--preset paper] [--steps 200000] [--seeds 0 1 2]

table1    Table 1 and Figure 5: every algorithm on every task
table2    Table 2, and Figures 2, 3, 4b and 7: DBCEM-TD3 beside CEM-TD3 on Ant
figure6   the sweeps of N and of alpha on HalfCheetah

It first estimates its time. A second call skips finished runs and resumes interrupted ones.
"""

import argparse
import concurrent.futures
import dataclasses
import datetime
import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from harness import DBCEM
from tabulate import tabulate
from tqdm import tqdm

import dbcem_jax as dj
from dbcem_jax.analysis.comparison import compare_runs
from dbcem_jax.config.run import resolve_run_config
from dbcem_jax.jax_utils.cores import get_core_count
from dbcem_jax.registry import get_algorithm_spec
from dbcem_jax.storage.policy_index import describe_stale_policy
from dbcem_jax.storage.run_directory import RunDirectory

ALGORITHMS = ("dbcem-td3", "cem-td3", "td3", "ddpg", "sac", "erl", "pderl", "cerl")
# Table 1 of the paper, at 1,000,000 steps of the v2 tasks. It has no DDPG. Its Walker2d row repeats
# Ant's from ERL on, so those cells are left out.
PAPERS_ALGORITHMS = ("sac", "td3", "erl", "pderl", "cerl", "cem-td3", "dbcem-td3")
PAPERS_RETURNS = {
    "ant": (3735, 3773, 1089, 1497, 3210, 4381, 5483),
    "halfcheetah": (10025, 10246, 7216, 8587, 7284, 10503, 11175),
    "hopper": (2944, 2854, 1117, 2755, 2576, 3667, 3698),
    "swimmer": (74, 87, 343, 317, 124, 90, 97),
    "walker2d": (4561, 3990),
}
SWEEPS = {"actors": (1, 2, 3, 4, 5), "fitness_decay": (0.6, 0.7, 0.8, 0.9, 0.95)}
# Milliseconds a step on one core, by algorithm: estimates from the sizes and counts of the updates.
MILLISECONDS = {
    "fast": (0.5, 0.55, 0.4, 0.3, 0.45, 0.4, 0.45, 1.3),
    "paper": (9.2, 6.5, 2.5, 1.9, 3.0, 1.7, 1.8, 20.0),
}
START_SECONDS = 20


@dataclasses.dataclass(frozen=True)
class Run:
    task: str
    algo: str
    seed: int
    settings: tuple = ()

    @property
    def path(self):
        words = self.task, self.algo, *itertools.chain(*self.settings), self.seed
        return OUTPUT_DIRECTORY / "runs" / "-".join(map(str, words))

    @property
    def is_finished(self):
        run = RunDirectory(self.path)
        steps = max([0, *(row.env_steps for row in run.read_evaluations())])
        return steps >= OPTIONS.steps and not describe_stale_policy(run, self.seed, steps)

    @property
    def remaining_seconds(self):
        done = max([0, *(row.env_steps for row in RunDirectory(self.path).read_evaluations())])
        step = MILLISECONDS[OPTIONS.preset][ALGORITHMS.index(self.algo)] / 1000
        if actors := dict(self.settings).get("actors"):
            step *= actors / get_algorithm_spec(self.algo).resolve(OPTIONS.preset)[0].actors
        return START_SECONDS + max(OPTIONS.steps - done, 0) * step

    def train(self):
        """Returns the error, if there is one."""
        flags = ["resume", self.path]
        if not (self.path / "config.json").exists():
            flags = ["train", "--env", self.task, "--algo", self.algo, "--preset", OPTIONS.preset]
            flags += ["--steps", OPTIONS.steps, "--seeds", self.seed, "--out", self.path]
            flags += [f"--{name.replace('_', '-')}={value}" for name, value in self.settings]
        # Concurrent runs each use one core.
        environment = os.environ | ({"JAX_NUM_CPU_DEVICES": "1"} if OPTIONS.jobs > 1 else {})
        process = subprocess.run(
            [*DBCEM, *map(str, flags)], env=environment, capture_output=True, text=True
        )
        return process.returncode and f"{self.path}: {process.stderr.strip().splitlines()[-1:]}"


def get_runs(item):
    if item == "table1":
        plans = itertools.product(OPTIONS.tasks, OPTIONS.algos, [()])
    elif item == "table2":
        plans = [("ant", algo, ()) for algo in ("cem-td3", "dbcem-td3")]
    else:
        plans = [("halfcheetah", "dbcem-td3", ((k, v),)) for k in SWEEPS for v in SWEEPS[k]]
    return [Run(task, algo, seed, own) for task, algo, own in plans for seed in OPTIONS.seeds]


def write_table(name, rows):
    text = tabulate(rows, "keys", "github", disable_numparse=True)
    (OUTPUT_DIRECTORY / f"{name}.md").write_text(text + "\n", encoding="utf-8")
    print(f"\n{text}")


def write_table1(runs):
    rows = {algo: {"algorithm": f"`{algo}`"} for algo in OPTIONS.algos}
    for task, algo in itertools.product(OPTIONS.tasks, OPTIONS.algos):
        (cell,) = compare_runs(
            [run.path for run in runs if (run.task, run.algo) == (task, algo)]
        ).tasks
        text = f"{cell.mean:,.0f}" + (f" ± {cell.std:,.0f}" if cell.seeds > 1 else "")
        paper = dict(zip(PAPERS_ALGORITHMS, PAPERS_RETURNS[task], strict=False)).get(algo)
        rows[algo][f"{task} (paper, 1M)"] = text + (f" ({paper:,})" if paper else "")
    write_table("table1", list(rows.values()))
    seeds = {algo: {"algorithm": f"`{algo}`"} for algo in OPTIONS.algos}
    for (task, algo), own in itertools.groupby(runs, lambda run: (run.task, run.algo)):
        finals = [RunDirectory(run.path).read_evaluations()[-1].return_mean for run in own]
        seeds[algo][task] = "; ".join(f"{final:,.0f}" for final in finals)
    write_table("table1-seeds", list(seeds.values()))
    dj.plot_runs([run.path for run in runs]).savefig(OUTPUT_DIRECTORY / "figure5.png", dpi=80)


def write_table2(runs):
    rows, best = [], None
    for algo, own in itertools.groupby(runs, lambda run: run.algo):
        own = list(own)
        curves = [RunDirectory(run.path).read_evaluations() for run in own]
        logs = [RunDirectory(run.path).read_iterations(run.seed) for run in own]
        grid = np.linspace(0, OPTIONS.steps, 201)
        mean = np.mean(
            [
                np.interp(grid, *np.array([(r.env_steps, r.return_mean) for r in c]).T)
                for c in curves
            ],
            0,
        )
        best = mean.max() if best is None else best  # CEM-TD3 comes first.
        # CEM-TD3 evolves in every iteration.
        evolutions = [sum(log.get("evolved", [1] * len(log["seed"]))) for log in logs]
        rows.append(
            {
                "algorithm": f"`{algo}`",
                "final return": f"{np.mean([curve[-1].return_mean for curve in curves]):,.0f}",
                "seconds": f"{np.mean([curve[-1].seconds for curve in curves]):,.0f}",
                "evolutions": f"{np.mean(evolutions):,.0f}",
                "steps to CEM-TD3's best": f"{grid[mean >= best][0]:,.0f}"
                if any(mean >= best)
                else "never",
                "diversity": f"{np.mean([np.mean(log['diversity']) for log in logs]):.3f}",
            }
        )
    write_table("table2", rows)
    firsts = [run.path for run in runs if run.seed == OPTIONS.seeds[0]]
    dj.diagnose_runs(firsts).savefig(OUTPUT_DIRECTORY / "figures-2-3-4b-7.png", dpi=70)


def draw_figure6(runs):
    for name, letter in zip(SWEEPS, "ab", strict=True):
        own = [run.path for run in runs if name in dict(run.settings)]
        dj.plot_runs(own).savefig(OUTPUT_DIRECTORY / f"figure6{letter}.png", dpi=80)


ITEMS = {"table1": write_table1, "table2": write_table2, "figure6": draw_figure6}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("items", nargs="*", metavar="ITEM", help="default: all")
    parser.add_argument("--preset", choices=MILLISECONDS, default="fast")
    parser.add_argument("--steps", default="1e6", help="the budget of each run (default: 1e6)")
    parser.add_argument("--seeds", nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("--tasks", nargs="+", choices=PAPERS_RETURNS, default=list(PAPERS_RETURNS))
    parser.add_argument("--algos", nargs="+", choices=ALGORITHMS, default=ALGORITHMS)
    parser.add_argument(
        "--jobs", type=int, default=get_core_count(), help="runs at once (default: the cores)"
    )
    parser.add_argument("--out", type=Path, default=Path("runs", "reproduce"))
    parser.add_argument("--estimate", action="store_true", help="stop after the estimate")
    OPTIONS = parser.parse_args()
    if not set(OPTIONS.items) <= set(ITEMS) or OPTIONS.jobs < 1:
        parser.error(f"choose items from {', '.join(ITEMS)}, and at least one job")
    try:
        config = resolve_run_config(
            OPTIONS.preset, {"steps": OPTIONS.steps, "seeds": OPTIONS.seeds}
        )
    except dj.InputError as error:
        parser.error(str(error))
    OPTIONS.steps, OPTIONS.seeds = config.steps, config.seeds
    # The budget sets the schedules, so runs of different budgets are kept apart.
    OUTPUT_DIRECTORY = OPTIONS.out / f"{OPTIONS.preset}-{OPTIONS.steps}"

    runs_by_item = {item: get_runs(item) for item in OPTIONS.items or ITEMS}
    left = [
        run for run in dict.fromkeys(itertools.chain(*runs_by_item.values())) if not run.is_finished
    ]
    costs = [run.remaining_seconds for run in left]
    estimate = datetime.timedelta(seconds=round(max([sum(costs) / OPTIONS.jobs, *costs])))
    print(f"{len(left)} runs to go, {OPTIONS.jobs} at a time: roughly {estimate} on a recent CPU.")
    if OPTIONS.estimate:
        sys.exit()
    with concurrent.futures.ThreadPoolExecutor(OPTIONS.jobs) as pool:
        try:
            errors = list(
                filter(None, tqdm(pool.map(Run.train, left), total=len(left), unit="run"))
            )
        except KeyboardInterrupt:
            pool.shutdown(cancel_futures=True)
            sys.exit("Stopped. The same command resumes.")
    if errors:
        sys.exit("\n".join(["These runs failed. The same command tries them again.", *errors]))
    for item, runs in runs_by_item.items():
        ITEMS[item](runs)
    print(f"\nThe tables and figures are in {OUTPUT_DIRECTORY}.")
