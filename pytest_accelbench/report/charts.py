"""What the page's charts share: their style, their ticks, and the way from matplotlib to an image."""

import base64
import io
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator

#: A chart has one line of each at most. The page writes the legend, so that a long label can wrap.
COLOURS = list(TABLEAU_COLORS.values())
_STYLE = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
_LEAST_TICKS = 3


def image(draw: Callable[[Axes], None], size: tuple[float, float] = (5.4, 3.3)) -> str:
    """Return what `draw` puts on a pair of axes, as a data URL."""
    # The style is not what the user's tests or files have set.
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph |Matplotlib currently does not support")  # The browser has the fonts.
        figure = Figure(figsize=size, layout="constrained")
        axes = figure.add_subplot()
        draw(axes)
        axes.minorticks_off()
        axes.grid(color="0.92")
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
        content = io.BytesIO()
        figure.savefig(content, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(content.getvalue()).decode()}"


def label(axis: Any, show: Callable[[float], str]) -> None:
    """Give an axis that has all its data at least three ticks, each with a label of its own."""
    low, high = axis.get_view_interval()
    while True:
        locators: list[Any] = [MaxNLocator(bins, steps=[1, 2, 5, 10], min_n_ticks=_LEAST_TICKS) for bins in (6, 3)]
        if axis.get_scale() == "log":
            locators.insert(0, LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
        for locator in locators:
            ticks = [tick for tick in locator.tick_values(low, high) if low <= tick <= high]
            if len(set(map(show, ticks))) == len(ticks) >= _LEAST_TICKS:
                axis.set_view_interval(low, high)
                axis.set_ticks(ticks)
                axis.set_major_formatter(FuncFormatter(lambda value, _: show(value)))
                return
        margin = abs(high + low) / 100 or high  # The range is too narrow for the digits that are shown.
        low, high = low - margin, high + margin
