"""Renders a report as one HTML page that needs no other file, no script and no network."""

import math

from jinja2 import Environment, PackageLoader, StrictUndefined

from sharpserve.confidence.calibration.metrics import COVERAGES
from sharpserve.evaluation.reporting import tables
from sharpserve.evaluation.reporting.schema import Report

_MAX_CHANGES_SHOWN = 200  # Per method. The JSON has them all.
_OUTCOME_LABELS = {"fixed": "improved", "broken": "regressed", "same grade": "same score"}


def render_html(report: Report) -> str:
    environment = Environment(
        loader=PackageLoader("sharpserve.evaluation.reporting", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html").render(
        report=report,
        tables=tables,
        coverages=COVERAGES.tolist(),
        compute_axis_limit=_compute_axis_limit,
        max_changes=_MAX_CHANGES_SHOWN,
        outcome_labels=_OUTCOME_LABELS,
    )


def _compute_axis_limit(rows: list[tables.MetricRow]) -> int:
    """A round number of percentage points on each side of zero that contains every interval."""
    differences = [row.comparison.difference for row in rows if row.comparison]
    limit = 100 * max((max(-difference.low, difference.high) for difference in differences), default=0.01)
    return math.ceil(limit) if limit <= 5 else 5 * math.ceil(limit / 5)
