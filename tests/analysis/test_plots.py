import os

import imageio.v2 as imageio
from commands import write_fake_run

import dbcem_jax as dj
from dbcem_jax.cli.main import main


def test_plot_draws_mean_and_leaves_no_temporary_file(tmp_path):
    run = write_fake_run(tmp_path / "a", "td3", {0: [0, 10], 1: [2, 20, 99]})
    (line,) = dj.plot_runs([run]).axes[0].lines
    assert line.get_xydata().tolist() == [[100, 1], [200, 15]]
    main(["plot", run, "--output", str(tmp_path / "curve.png"), "--x-axis", "seconds"])
    assert imageio.imread(tmp_path / "curve.png").std() > 0
    assert sorted(os.listdir(tmp_path)) == ["a", "curve.png"]


def test_many_methods_have_distinct_styles_and_legend_is_outside(tmp_path):
    figure = dj.plot_runs(
        [write_fake_run(tmp_path / f"{n}", f"_a${n}$", {0: [0, n]}) for n in range(24)]
    )
    figure.draw_without_rendering()
    (axes,), (legend,) = figure.axes, figure.legends
    assert len({(line.get_color(), line.get_linestyle()) for line in axes.lines}) == 24
    assert legend.get_texts()[3].get_text() == "_a$20$"
    assert not legend.get_window_extent().overlaps(axes.get_window_extent())
    assert axes.get_window_extent().height / figure.dpi > 2
