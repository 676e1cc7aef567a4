"""Export of report tables as CSV and LaTeX."""

from pathlib import Path
from typing import Any

import pyarrow as pa

from ocl_recur.reporting.formatting import MISSING_VALUE_TEXT, ResultTable, Statistic

LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # after \\ they would be parsed as its arguments
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "→": r"$\rightarrow$",
        "≥": r"$\geq$",
        "…": r"\ldots{}",
        MISSING_VALUE_TEXT: "--",
        "\n": "; ",
    }
)


def write_csv(table: ResultTable, path: Path) -> None:
    """Write `table` with unrounded values, and with separate columns for interval bounds and censoring."""
    # Imported lazily: it loads the file readers, which the report of a single run does not need.
    from ocl_recur.streams.files.writing import write_batches

    columns: list[tuple[str, list[Any]]] = []
    for i, (title, is_numeric) in enumerate(zip(table.header, table.numeric_column_mask, strict=True)):
        cells = [row[i] for row in table.rows]
        if not is_numeric:
            columns.append((title, cells))
            continue
        title = title.removesuffix(" [95% interval]")
        statistics = [cell if isinstance(cell, Statistic) else Statistic(None) for cell in cells]
        columns.append((title, [statistic.value for statistic in statistics]))
        if any(statistic.confidence_interval for statistic in statistics):
            intervals = [statistic.confidence_interval or (None, None) for statistic in statistics]
            columns += [
                (f"{title} low", [low for low, _ in intervals]),
                (f"{title} high", [high for _, high in intervals]),
            ]
        if any(statistic.is_censored for statistic in statistics):
            columns.append((f"{title} censored", [statistic.is_censored for statistic in statistics]))
    names, values = zip(*columns, strict=True)
    write_batches(path, [pa.record_batch(list(values), names)])


def to_latex(table: ResultTable) -> str:
    r"""Return `table` as a LaTeX `tabular` for the booktabs package.

    >>> print(to_latex(ResultTable("", ["a_b", "score"], [["50% & more", Statistic(-0.5, (-1, 0))]])))
    \begin{tabular}{lr}
    \toprule
    a\_b & score \\
    \midrule
    50\% \& more & $-$0.500 {\scriptsize[$-$1.000, 0.000]} \\
    \bottomrule
    \end{tabular}
    """

    def format_cell(cell: str | Statistic) -> str:
        if isinstance(cell, str):
            return cell.translate(LATEX_ESCAPES)
        interval = rf" {{\scriptsize{cell.interval_text}}}" if cell.confidence_interval else ""
        return (
            (cell.value_text + interval)
            .replace("-", "$-$")
            .replace("≥", LATEX_ESCAPES[ord("≥")])
            .replace(MISSING_VALUE_TEXT, "--")
        )

    header, *rows = (" & ".join(map(format_cell, row)) + r" \\" for row in [table.header, *table.rows])
    alignments = "".join("r" if is_numeric else "l" for is_numeric in table.numeric_column_mask)
    return "\n".join(
        [
            rf"\begin{{tabular}}{{{alignments}}}",
            r"\toprule",
            header,
            r"\midrule",
            *rows,
            r"\bottomrule",
            r"\end{tabular}",
        ]
    )
