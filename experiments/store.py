"""The stored results: a table of evaluations, and a manifest of the runs and the benchmarks."""

import collections
import csv
import json
import platform
import re
import subprocess
from pathlib import Path

from dbcem_jax.jax_utils.cores import get_core_count
from dbcem_jax.storage.tables import Evaluation

RESULTS = Path(__file__).parent / "results"
TABLE, MANIFEST = RESULTS / "evaluations.csv", RESULTS / "manifest.json"
COLUMNS = ("case", "seed", "env_steps", "seconds", "return_mean", "return_std")


def read_manifest():
    return json.loads(MANIFEST.read_text(encoding="utf-8"))


def write_manifest(manifest):
    """One line for each entry, so that a diff shows what was measured."""
    sections = [
        f'"{name}": [\n' + ",\n".join(json.dumps(e, ensure_ascii=False) for e in entries) + "\n]"
        for name, entries in manifest.items()
    ]
    MANIFEST.write_text("{" + ",\n".join(sections) + "}\n", encoding="utf-8")


def read_curves():
    """The evaluations by case and seed."""
    curves = collections.defaultdict(list)
    with TABLE.open(newline="") as file:
        for cells in csv.DictReader(file):
            row = Evaluation.from_row({name: text or "nan" for name, text in cells.items()})
            curves[cells["case"], row.seed].append(row)
    return curves


def get_runs(case):
    """The case's manifest entries, each with its evaluations."""
    curves, runs = read_curves(), sorted(read_manifest()["runs"], key=lambda run: run["seed"])
    return [r | {"evaluations": curves[case, r["seed"]]} for r in runs if r["case"] == case]


def add_run(entry, evaluations):
    """It replaces the case's runs of any other commit, so that a table never mixes them."""
    manifest, curves, entry = read_manifest(), read_curves(), entry | describe_provenance()
    kept = [
        run
        for run in manifest["runs"]
        if run["case"] != entry["case"]
        or (run["commit"] == entry["commit"] and run["seed"] != entry["seed"])
    ]
    curves[entry["case"], entry["seed"]] = evaluations
    write_runs(manifest | {"runs": [*kept, entry]}, curves)


def write_runs(manifest, curves):
    with TABLE.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(COLUMNS)
        for run in manifest["runs"]:
            for row in curves[run["case"], run["seed"]]:
                values = (f"{getattr(row, name):.10g}" for name in COLUMNS[1:])
                writer.writerow([run["case"], *(value.replace("nan", "") for value in values)])
    write_manifest(manifest)


def get_benchmark(name):
    return next(entry for entry in read_manifest()["benchmarks"] if entry["name"] == name)


def add_benchmark(entry):
    manifest = read_manifest()
    kept = [other for other in manifest["benchmarks"] if other["name"] != entry["name"]]
    write_manifest(manifest | {"benchmarks": [*kept, describe_provenance() | entry]})


def describe_provenance():
    command = ["git", "log", "-1", "--format=%h", "--", "dbcem_jax"]
    commit = subprocess.run(command, cwd=RESULTS.parents[1], capture_output=True, text=True).stdout
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    machine = model[1] if model else platform.processor()
    return {"commit": commit.strip() or None, "machine": machine, "cores": get_core_count()}
