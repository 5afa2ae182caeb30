"""The cases of benchmark.py that concern NCNES."""

import os
import socket
import subprocess

import bbob
import numpy as np
import scipy.stats
from harness import DBCEM, IMAGES, get_seconds_per_step, measure_best_seconds, open_cold_start

from dbcem_jax.storage.run_directory import RunDirectory

SEEDS = list(range(25))
SOLVED = 1e-2
ATARI_WEIGHTS, FRAMES_PER_STEP = 1_685_667, 4
EVOSAX = {
    "SNES": ("SNES", None, False),
    "SNES 75": ("SNES", 75, False),
    "sep-CMA-ES": ("Sep_CMA_ES", 75, True),
}


def minimize_with_ncnes(size, **settings):
    import functions
    import jax

    import dbcem_jax as dj

    def minimize(function, start, evaluations, key):
        generations = evaluations // dj.search.NCNES().size
        search = dj.search.NCNES(generations=generations, scale=functions.INITIAL_STD, **settings)

        def run_generation(state, _):
            state, points = search.ask(state)
            return search.tell(state, -function(points)), None

        return -search.best(
            jax.lax.scan(run_generation, search.init(key, start), length=generations)[0]
        )[1]

    return functions.compute_min_values(minimize, size, SEEDS)


def get_significance_mark(ours, theirs):
    """By Wilcoxon's signed-rank test at 5%. Values below `SOLVED` count as equal."""
    margins = np.maximum(theirs, SOLVED) - np.maximum(ours, SOLVED)
    margins = margins[np.abs(margins) > SOLVED / 10]
    if len(margins) and scipy.stats.wilcoxon(margins).pvalue < 0.05:
        return " +" if scipy.stats.rankdata(np.abs(margins)) @ np.sign(margins) > 0 else " −"
    return ""


def compare_multimodal(peer):
    """Mean minimums over 25 seeds. A + marks where NCNES is better, and a − where worse."""
    import functions

    for size in functions.DIMENSIONS:
        ours = minimize_with_ncnes(size)
        others = {"φ = 0": minimize_with_ncnes(size, diversity_weight=0)}
        others |= {
            name: peer("minimize_with_evosax", *how, size, SEEDS) for name, how in EVOSAX.items()
        }
        for function, values in ours.items():
            row = {"D": size, "function": function, "NCNES": _format_mean(values)}
            seeds = {"NCNES": values} | {name: other[function] for name, other in others.items()}
            row |= {
                name: _format_mean(seeds[name]) + get_significance_mark(values, seeds[name])
                for name in others
            }
            yield row | {"seeds": {k: [float(f"{x:.4g}") for x in v] for k, v in seeds.items()}}


def _format_mean(values):
    mean = np.mean(values)
    return "0" if mean < SOLVED else f"{mean:,.0f}" if mean > 99 else f"{mean:.3g}"


def minimize_with_defaults(objective, start, budget, seed):
    import dbcem_jax as dj

    dj.search.minimize(objective, start, budget=budget, bounds=bbob.BOUNDS, seed=seed, quiet=True)


def compare_bbob(peer):
    """The percentage of targets that `minimize` and pycma reach, on instances not used to tune."""
    for size, instances in {10: [*range(71, 81)], 40: [71, 72, 73]}.items():
        results = {
            "minimize": bbob.count_targets(minimize_with_defaults, size, instances),
            "pycma": peer("count_pycma_targets", size, instances),
        }
        for method, (counts, seconds) in results.items():
            percentages = 100 * np.mean(counts, axis=1) / len(bbob.TARGETS)
            groups = {"all": range(1, 25), **bbob.GROUPS}
            row = {name: percentages[np.array(group) - 1].mean() for name, group in groups.items()}
            seconds /= np.size(counts)
            yield {"D": size, "method": method, **row, "seconds": seconds, "seeds": counts}


def compare_standard_functions(peer):
    """The median and the worst minimum over 11 seeds, in 10 dimensions."""
    seeds = [*range(100, 111)]
    results = {
        "minimize": bbob.minimize_standard_functions(minimize_with_defaults, seeds),
        "pycma": peer("minimize_standard_functions_with_pycma", seeds),
    }
    for method, minimums in results.items():
        row = {name: f"{np.median(v):.2g} ({max(v):.2g})" for name, v in minimums.items()}
        yield {"method": method, **row, "seeds": minimums}


def count_basins(peer):
    """Draws docs/images/basins.png, and counts the basins of Himmelblau's four that are found."""
    import jax
    from matplotlib.figure import Figure
    from matplotlib.patches import Ellipse

    import dbcem_jax as dj

    def compute_himmelblau(points):
        x, y = points[..., 0], points[..., 1]
        return (x**2 + y - 11) ** 2 + (x + y**2 - 7) ** 2

    def run_search(search, seed):
        def run_generation(state, _):
            state, points = search.ask(state)
            return search.tell(state, -compute_himmelblau(points)), state.distribution

        first = search.init(jax.random.key(seed), np.zeros(2))
        return jax.lax.scan(run_generation, first, length=search.generations)[1]

    grid = np.stack(np.meshgrid(*[np.linspace(-5.5, 5.5, 200)] * 2), axis=-1)
    figure = Figure((8, 4.3), layout="constrained")
    variants = {"NCNES": {}, "φ = 0": {"diversity_weight": 0}}
    for axes, (name, settings) in zip(figure.subplots(1, 2), variants.items(), strict=True):
        search = dj.search.NCNES(distributions=8, generations=100, scale=2.0, **settings)
        runs = jax.device_get(jax.vmap(run_search, (None, 0))(search, np.array(SEEDS)))
        axes.contourf(*grid.T, np.log1p(compute_himmelblau(grid)).T, 20, cmap="gray_r")
        for index, path in enumerate(runs.means[0].swapaxes(0, 1)):
            axes.plot(*path.T, color=f"C{index}", marker="o", markevery=[-1])
            for time in (12, 25):
                sides = 2 * np.sqrt(runs.variances[0, time, index])
                axes.add_patch(
                    Ellipse(path[time], *sides, fill=False, color=f"C{index}", alpha=0.6)
                )
        axes.set(title=name, aspect="equal")
        quadrants = [len(np.unique(means > 0, axis=0)) for means in runs.means[:, -1]]
        yield {"search": name, "basins found": np.mean(quadrants)}
    figure.savefig(IMAGES / "basins.png", dpi=80)


def time_ask_tell(peer):
    """Seconds for a generation of 75 samples of the Atari network, beside evosax's SNES."""
    import jax

    import dbcem_jax as dj

    search, key = dj.search.NCNES(), jax.random.key(0)
    state = search.init(key, jax.numpy.zeros(ATARI_WEIGHTS))
    ask = measure_best_seconds(search.ask, state)
    tell = measure_best_seconds(search.tell, state, jax.random.normal(key, (search.size,)))
    theirs = peer("time_evosax_generation", search.size, ATARI_WEIGHTS)
    yield {"ask": ask, "tell": tell, "peer": theirs, "ratio": theirs / (ask + tell)}


def time_atari(peer):
    """Frames a second after the first generation of `fast`, beside a plain PyTorch loop."""
    cores = sorted(os.sched_getaffinity(0))
    variants = {
        "all cores": ([cores], ""),
        "with the peer's network": ([cores], "--convolution-channels 32 64 64 --actor-layers 512"),
        "one core": ([cores[:1]], ""),
        "a process on each core": ([[core] for core in cores], ""),
    }
    for game, variant_count in {"freeway": 4, "breakout": 1}.items():
        theirs = FRAMES_PER_STEP / peer("time_torch_atari_step", game, 1000)
        for name, (layout, flags) in list(variants.items())[:variant_count]:
            ours = FRAMES_PER_STEP / _time_atari_step(layout, f"--env atari:{game} {flags}")
            yield {"game": game, "on": name, "ours": ours, "peer": theirs, "ratio": ours / theirs}


def _time_atari_step(layout, flags):
    """Seconds a step, with a process on each set of cores."""
    flags += " --algo ncnes --steps 60000 --time-limit 1000 --eval-every 30000"
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with open_cold_start() as (run, environment):
        processes = []
        for number, cores in enumerate(layout):
            hosts = f"--coordinator {address} --processes {len(layout)} --process-id {number}"
            command = ["taskset", "-c", ",".join(map(str, cores)), *DBCEM, "train", "--out", run]
            command += [*flags.split(), "--eval-episodes", "1", *hosts.split() * (len(layout) > 1)]
            processes.append(subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL))
        if any([process.wait() for process in processes]):  # noqa: C419
            raise RuntimeError("the Atari run failed")
        return get_seconds_per_step(RunDirectory(run).read_evaluations())


def score_atari_baselines(peer):
    """Mean returns of random actions over 10 episodes, and of the best constant one over 30."""
    import jax
    import scores

    import dbcem_jax as dj
    from dbcem_jax.data.episodes import run_episodes

    def compute_returns(env, choices, seed):
        """`choices` holds an action for each time and episode."""
        choices, size = jax.numpy.asarray(choices), env.spaces.actions.size
        keys = jax.random.split(jax.random.key(seed), choices.shape[1])
        return run_episodes(env, lambda _, time: jax.nn.one_hot(choices[time], size), keys).returns

    for game in scores.GAMES:
        env = dj.make_env(f"atari:{game}")
        size, shape = env.spaces.actions.size, (env.time_limit, 10)
        best = int(compute_returns(env, np.tile(np.arange(size), (env.time_limit, 1)), 0).argmax())
        yield {
            "game": game,
            "random": float(
                compute_returns(env, np.random.default_rng(0).integers(size, size=shape), 1).mean()
            ),
            "best action": best,
            "held": float(compute_returns(env, np.full((env.time_limit, 30), best), 1).mean()),
        }


CASES = {
    "multimodal": compare_multimodal,
    "bbob": compare_bbob,
    "standard_functions": compare_standard_functions,
    "basins": count_basins,
    "ask_tell": time_ask_tell,
    "atari_speed": time_atari,
    "atari_chance": score_atari_baselines,
}
