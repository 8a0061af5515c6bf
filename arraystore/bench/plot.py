"""Draw rates as groups of bars."""

from collections.abc import Mapping

from arraystore.errors import naming, optional

Panels = Mapping[str, Mapping[str, float]]  # a title, and the value of each bar under it


def check_available() -> None:
    optional("matplotlib.figure", "plot", "--plot")


def rounded(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"


def draw(panels: Panels, path: str, unit: str, columns: int = 3, marked: str = "") -> None:
    """Save one panel of horizontal bars for each title. Bars named `marked` stand out."""
    rows = -(-len(panels) // columns)
    height = 0.9 + 0.25 * max(map(len, panels.values()))
    figure = optional("matplotlib.figure", "plot", "--plot").Figure(
        (4.4 * columns, height * rows), layout="constrained"
    )
    for number, (title, bars) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        colours = ["#1f6feb" if name == marked else "#9aa4b2" for name in bars]
        drawn = axes.barh(list(bars), list(bars.values()), color=colours)
        axes.bar_label(drawn, list(map(rounded, bars.values())), padding=2, fontsize=8)
        axes.set_title(title, fontsize=10, loc="left", parse_math=False)
        axes.set_xlabel(unit, fontsize=8)
        axes.tick_params(labelsize=8)
        axes.margins(x=0.15)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    with naming(path):
        figure.savefig(path, dpi=110, format="png")
