"""CSV tables, also as spreadsheets save them."""

import re

import pytest

import dbcem_jax as dj
from dbcem_jax.storage.tables import TableWriter, read_evaluations, read_table

CLEAN = "seed,env_steps,seconds,return_mean,return_std\n0,100,1.5,-2.25,0.5\n0,200,3.0,-7.125,0.0\n"
HEADER, FIRST, SECOND = CLEAN.splitlines()
VARIANTS = {
    "windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old-mac": CLEAN.replace("\n", "\r").encode(),
    "semicolons": CLEAN.replace(",", ";").encode(),
    "decimal-commas": ("sep=;\n" + CLEAN.replace(",", ";").replace(".", ",")).encode(),
    "utf-16-tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "sorted": f"{HEADER}\n{SECOND}\n{FIRST}".encode(),
    "padded": (CLEAN.replace(",", ", ").replace("\n", ",\n") + ",,,,,\n\n").encode(),
    "quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN).encode(),
    "remarks": f"{HEADER.title()},Remarks\n{FIRST},good\n{SECOND.replace('-', '−')},\n".encode(),
    "interrupted-row": (CLEAN + "0,30").encode(),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_resaved_table_is_read_and_extended(name, tmp_path):
    path, expected = (
        tmp_path / "table.csv",
        [dj.Evaluation(0, 100, 1.5, -2.25, 0.5), dj.Evaluation(0, 200, 3, -7.125, 0)],
    )
    writer = TableWriter(path)
    writer.append([vars(expected[0])])
    path.write_bytes(VARIANTS[name])
    assert read_evaluations(path) == expected
    expected.append(dj.Evaluation(0, 300, 4.5, 1e-5, 0, 2))
    writer.append([vars(expected[-1])])
    assert read_evaluations(path) == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("return_mean", "mean", "no column return_mean"),
        ("-2.25", "#NAME?", "line 2, return_mean is '#NAME"),
        ("-2.25", '"1,234"', "thousands separators"),
        ("200", "5.000", "thousands separators"),
        ("-2.25", "", "return_mean is empty"),
        ("-2.25", "-2,25", "more cells than the header"),
    ],
)
def test_ambiguous_table_is_rejected_with_the_cause(old, new, message, tmp_path):
    (tmp_path / "table.csv").write_text(CLEAN.replace(old, new))
    with pytest.raises(dj.InputError, match=message):
        read_evaluations(tmp_path / "table.csv")


def test_writer_keeps_a_table_that_it_cannot_read(tmp_path):
    (tmp_path / "table.csv").write_text("my notes\n")
    TableWriter(tmp_path / "table.csv").append([{"seed": 1, "env_steps": 2}])
    assert read_table(tmp_path / "table.csv") == [{"seed": 1, "env_steps": 2}]
    assert (tmp_path / "table.unreadable-1.csv").read_text() == "my notes\n"
