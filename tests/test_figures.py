import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

import actlab


def curve(axes, label):
    return next(line for line in axes.lines if line.get_label() == label).get_ydata()


def words(figure):
    return " | ".join(text.get_text() for text in figure.findobj(Text))


def test_plot_gives_a_figure_of_the_results_own_numbers(here):
    before = dict(matplotlib.rcParams)
    result = actlab.compare("sigmoid", "tanh", depth=30, width=64)
    variance, gradient, share, rank = result.plot().axes
    assert variance.get_yscale() == "log"
    assert curve(variance, "tanh") == pytest.approx(result["tanh"].layers["var"].floats())
    assert curve(gradient, "sigmoid")[0] < 1e-30 < gradient.get_ylim()[0]
    assert np.isnan(curve(share, "sigmoid")[-1])
    assert curve(rank, "tanh") == pytest.approx(result["tanh"].layers["rank"].floats())
    figure = result.plot("mean")
    figure.axes[0].set_title("Mine")
    figure.savefig("mine.pdf")
    assert dict(matplotlib.rcParams) == before and (here / "mine.pdf").exists()
    with pytest.raises(actlab.ActlabError, match="Did you mean 'variance'"):
        result.plot("varaince")


def test_distributions_share_one_scale():
    (axes,) = actlab.compare("linear", gain=0.5, depth=3, width=256).plot("distributions").axes
    heights = [np.ptp(path.vertices[:, 1]) for path in axes.collections[0].get_paths()]
    assert np.divide(heights[1:], heights[:-1]) == pytest.approx([0.5, 0.5], rel=0.25)


def test_a_plot_takes_the_users_style_and_size():
    result = actlab.compare("sigmoid", "tanh", depth=30, width=64)
    with matplotlib.rc_context({"font.size": 7, "font.family": "serif"}):
        figure = result.plot("variance")
    figure.set_size_inches(5.5, 2.5)
    figure.draw_without_rendering()
    label = figure.axes[0].yaxis.label
    assert (label.get_fontsize(), label.get_fontfamily()) == (7, ["serif"])
    title, legend, *panels = (each.get_tightbbox() for each in (*figure.texts, *figure.legends, *figure.axes))
    assert all(legend.y1 < panel.y0 and panel.y1 < title.y0 for panel in panels)


def test_a_statistic_goes_on_the_users_own_axes():
    result = actlab.compare("tanh", depth=30, width=64)
    figure = Figure()
    left, right = figure.subplots(1, 2)
    assert result.plot("gradient", ax=left) is figure is result.plot("rank", ax=right)
    assert curve(left, "tanh") == pytest.approx(result["tanh"].layers["grad_var"].floats())
    assert left.get_legend_handles_labels()[1] == ["tanh", "theory"]
    actlab.compare("relu:he", depth=30, width=64).plot("gradient", ax=left)
    assert curve(left, "tanh") == pytest.approx(result["tanh"].layers["grad_var"].floats())
    with pytest.raises(actlab.ActlabError, match="variance, gradient"):
        result.plot("verdict", ax=left)


@pytest.mark.parametrize(
    ("stacks", "keys", "expected"),
    [
        (["sigmoid"], {"depth": 100}, "↓ "),
        (["tanh"], {"gain": 2.5, "depth": 30, "width": 256}, "sensitivity"),
        (["relu:he"], {"bias_mean": -10}, "exactly 0"),
        (["tanh"], {"gain": 10, "depth": 2}, "share of values\nwith no slope"),
        (["relu:he"], {"bias_mean": -10, "batch": 100}, "share of units\nthat are dead"),
        (["tanh"], {"batch": 1}, "gradient\nvariance"),
        ([f"tanh({number} * x)" for number in range(1, 10)], {}, "tanh(9 * x): not healthy"),
    ],
)
def test_the_first_figure_shows_what_decided_the_verdict(stacks, keys, expected):
    assert expected in words(actlab.compare(*stacks, **{"depth": 10, "width": 64, **keys}).plot())


def test_sudden_trouble_in_a_deep_stack_is_no_vertical_line():
    result = actlab.compare("sigmoid", depth=1000, width=16, seeds=1)
    _, gradient, share, _ = result.plot().axes
    for axes, layers in ((share, [0, 4]), (gradient, [995, 999])):
        left, right = (axes.transScale + axes.transLimits).transform([(layer, 1) for layer in layers])[:, 0]
        assert 0.15 < right - left < 0.5 and left > 0 and right < 1


def test_a_curve_shows_from_under_one_that_coincides():
    variance = actlab.compare("relu", "leaky_relu", "tanh", "max(x, 0)", depth=8, width=64).plot().axes[0]
    widths = {line.get_label(): line.get_linewidth() for line in variance.lines}
    assert widths["relu"] - 1 > widths["leaky_relu"] > widths["max(x, 0)"] + 1 and widths["tanh"] == widths["max(x, 0)"]


def test_a_models_figure_shows_the_quantity_of_its_finding():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(each for _ in range(30) for each in (torch.nn.Linear(64, 64), torch.nn.Tanh())))
    for layer in model[::2]:
        torch.nn.init.normal_(layer.weight, std=0.3)
    result = actlab.probe(model, torch.randn(16, 64))
    (panel,) = (axes for axes in result.plot().axes if axes.get_title().startswith("sensitivity"))
    assert result.findings[0].kind == "chaotic"
    assert panel.lines[0].get_xdata() == pytest.approx(result.stacks[0].layers["sensitivity"].log10())
