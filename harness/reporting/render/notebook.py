"""A report that displays itself in a notebook."""

from html import escape

from harness.reporting.render.options import RenderOptions
from harness.reporting.report import Report

FRAME_HEIGHT = 700


class ReportView:
    """The report of a sweep. A notebook shows it as the page that `harness report` writes, and elsewhere it is text."""

    def __init__(self, report: Report) -> None:
        self._report = report

    def __repr__(self) -> str:
        from harness.reporting.render.summary import summarise

        findings = [text for comparison in self._report.comparisons for text in summarise(comparison)]
        return "\n".join([f"Report of {self._report.manifest.root}", *findings, *self._report.warnings()])

    def _repr_html_(self) -> str:
        """The frame keeps the page's styles from changing the notebook's."""
        from harness.reporting.render.files import build_parts, render_page
        from harness.reporting.render.tables import build_failure_tables

        options = RenderOptions()
        parts = [*build_parts(self._report, options), *build_failure_tables(self._report)]
        page = escape(render_page(self._report, parts, options))
        return (
            f'<div><iframe sandbox srcdoc="{page}" style="width:100%;height:{FRAME_HEIGHT}px;border:0"></iframe></div>'
        )
