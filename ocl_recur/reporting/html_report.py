"""Writing of the HTML report and of its exported tables and figures."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import jinja2
import pyarrow as pa

from ocl_recur.core.atomic_write import write_bytes_atomically
from ocl_recur.reporting import table_export
from ocl_recur.reporting.comparison import load_runs
from ocl_recur.reporting.formatting import ResultTable, Statistic, format_display_text
from ocl_recur.reporting.sections import Section, SvgFigure, build_comparison_sections, build_run_section
from ocl_recur.reporting.style import use_report_style
from ocl_recur.reporting.summary_tables import (
    Metrics,
    format_method_name,
    format_scenario_name,
    replace_concept_ids_with_names,
)
from ocl_recur.storage.results_directory import (
    EXPORT_INDEX_FILENAME,
    MANIFEST_FILENAME,
    METRICS_FILENAME,
    REPORT_FILENAME,
    check_finished,
    delete_report_exports,
    read_trace,
)

MAX_FILENAME_LENGTH = 80  # characters


def write_run_report(metrics: Metrics, trace: pa.Table, output_directory: Path) -> Section:
    """Write `report.html` for one run to `output_directory`, and return its section."""
    with use_report_style():
        section = build_run_section(replace_concept_ids_with_names(metrics), trace)
    seed = metrics["run"].get("seed")
    subtitle_items = [
        _format_count(metrics["rows"], "row"),
        *([] if seed is None else [f"seed {format_display_text(seed)}"]),
    ]
    subtitle_items += [f"fold {metrics['run']['fold']}"] if "fold" in metrics["run"] else []
    if metrics["visits_from"] != "none":
        concept_noun = "true concept" if metrics["visits_from"] == "true" else "predicted concept"
        subtitle_items[1:1] = [
            _format_count(metrics["concepts"], concept_noun),
            _format_count(metrics["visits"], "visit"),
        ]
    _write_page(
        f"{format_display_text(format_method_name(metrics))} on {format_display_text(format_scenario_name(metrics))}",
        subtitle_items,
        [section],
        output_directory,
    )
    return section


def write_report(directories: Iterable[str | Path] | str | Path, output_directory: str | Path) -> Path:
    """Combine all runs under `directories` into `report.html` in `output_directory`, and return its path.

    Tables are also exported to `tables/` as CSV and LaTeX, and figures to `figures/` as SVG.
    """
    runs = load_runs([directories] if isinstance(directories, str | Path) else directories)
    output_directory = Path(output_directory)
    _check_output_directory(output_directory, [run.directory.resolve() for run in runs])
    if len(runs) == 1:
        sections = [write_run_report(runs[0].metrics, read_trace(runs[0].directory), output_directory)]
    else:
        with use_report_style():
            sections = build_comparison_sections(runs)
        methods = {run.method for run in runs}
        scenarios = {run.scenario for run in runs}
        title = f"{_format_count(len(methods), 'method')} on {_format_count(len(scenarios), 'scenario')}"
        _write_page(title, [_format_count(len(runs), "run")], sections, output_directory)
    _export_tables_and_figures(sections, output_directory)
    return output_directory / REPORT_FILENAME


def _check_output_directory(output_directory: Path, run_directories: Sequence[Path]) -> None:
    """Raise `ValueError` if `output_directory` contains results but is not a reported run or an ancestor of one."""
    check_finished(output_directory)
    if (output_directory / METRICS_FILENAME).exists():
        is_allowed = run_directories == [output_directory.resolve()]
    else:
        is_allowed = not (output_directory / MANIFEST_FILENAME).exists() or any(
            run_directory.is_relative_to(output_directory.resolve()) for run_directory in run_directories
        )
    if not is_allowed:
        raise ValueError(f"{output_directory} contains results that are not in this report; choose another --out")


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _write_page(title: str, subtitle_items: list[str], sections: Sequence[Section], output_directory: Path) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.tests["svg_figure"] = lambda item: isinstance(item, SvgFigure)
    environment.filters["max_cell_value"] = _get_max_cell_value
    page = environment.get_template("report.html").render(title=title, subtitle_items=subtitle_items, sections=sections)
    write_bytes_atomically(output_directory / REPORT_FILENAME, page.encode())


def _get_max_cell_value(table: ResultTable) -> float:
    """Return the largest value in `table`, or 1 if that is 0, as the scale of a heatmap."""
    return max((cell.value or 0 for row in table.rows for cell in row if isinstance(cell, Statistic)), default=0) or 1


def _export_tables_and_figures(sections: Sequence[Section], output_directory: Path) -> None:
    """Write each figure as SVG and each non-empty table as CSV and LaTeX, with file names derived from the titles."""
    delete_report_exports(output_directory)
    used_paths: set[str] = set()
    exported_paths = []
    for section in sections:
        for item in section.items:
            name = "-".join(re.findall("[a-z0-9]+", f"{section.title} {item.title}".lower()))[:MAX_FILENAME_LENGTH]
            subdirectory = "figures" if isinstance(item, SvgFigure) else "tables"
            while f"{subdirectory}/{name}" in used_paths:  # distinct titles can map to the same file name
                name += "-"
            used_paths.add(f"{subdirectory}/{name}")
            if isinstance(item, SvgFigure):
                exported_paths.append(f"figures/{name}.svg")
                write_bytes_atomically(output_directory / subdirectory / f"{name}.svg", item.svg.encode())
            elif item.rows:
                exported_paths += [f"tables/{name}.csv", f"tables/{name}.tex"]
                table_export.write_csv(item, output_directory / subdirectory / f"{name}.csv")
                write_bytes_atomically(
                    output_directory / subdirectory / f"{name}.tex", f"{table_export.to_latex(item)}\n".encode()
                )
    write_bytes_atomically(output_directory / EXPORT_INDEX_FILENAME, "\n".join(exported_paths).encode())
