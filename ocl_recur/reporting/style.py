"""Shared matplotlib style, and SVG rendering."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, ScalarFormatter

# Okabe and Ito's colours, which are distinguishable with common colour blindness, and two of Paul Tol's.
COLORS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#332288", "#999933"]
# Paul Tol's pale and light colours, used for concepts when `COLORS` represents methods.
PALE_COLORS = ["#BBCCEE", "#EEEEBB", "#FFCCCC", "#CCDDAA", "#CCEEFF", "#EEDD88", "#FFAABB", "#77AADD"]
FOREGROUND_COLOR, GRAY, LIGHT_GRAY = "#222222", "#8a8a8a", "#d9d9d9"
FIGURE_WIDTH_INCHES = 7.2  # the full width of a two-column paper
PLAIN_NOTATION_RANGE = (0.002, 5000)  # y-axis limits for which plain tick labels fit in the margin

RC_PARAMS: dict[Any, Any] = {
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 8,
    "text.parse_math": False,  # user text such as $a_b_c$ must not be parsed as math
    "svg.fonttype": "none",  # keeps text as text elements, which makes the file smaller
    "svg.hashsalt": "ocl-recur",  # makes the output deterministic
    "axes.prop_cycle": f"cycler(color={COLORS})",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.titlesize": 8,
    "axes.titley": 1.0,  # automatic title placement measures every tick label again
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#ececec",
    "grid.linewidth": 0.5,
    "xtick.major.size": 2.5,
    "ytick.major.size": 2.5,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "lines.linewidth": 1.1,
    "lines.markersize": 3,
    "legend.frameon": False,
    "legend.borderpad": 0,
    "legend.borderaxespad": 0,
    "legend.fontsize": 7.5,
    "legend.handlelength": 1.5,
    "legend.handletextpad": 0.5,
    "legend.columnspacing": 1.3,
}


@contextmanager
def use_report_style() -> Iterator[None]:
    """Apply the report style within the context. The user's matplotlib settings are ignored and then restored."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        # The viewer's fonts render the text, so glyphs missing from local fonts do not matter.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(RC_PARAMS)
        yield


def render_svg(figure: Figure) -> str:
    """Render `figure` as an `<svg>` element, for embedding in HTML or saving as a file."""
    for axes in figure.axes:
        # The default offset text ("1e5") above an axis would overlap the legend.
        fits_plain_notation = PLAIN_NOTATION_RANGE[0] < max(map(abs, axes.get_ylim())) < PLAIN_NOTATION_RANGE[1]
        if not fits_plain_notation and isinstance(axes.yaxis.get_major_formatter(), ScalarFormatter):
            axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    buffer = io.StringIO()
    with use_report_style():
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    element = buffer.getvalue()
    # Paths dominate the file size, and 0.01 pt exceeds any print resolution, so truncate their coordinates.
    element = re.sub(r'<path d="[^"]*"', lambda path: " ".join(re.sub(r"(\.\d\d)\d+", r"\1", path[0]).split()), element)
    # Groups are numbered from 1 in every figure, and ids must be unique in a page.
    return re.sub(r'<g id="[^"]*"', "<g", element[element.index("<svg") :])
