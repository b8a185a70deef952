"""The report as one page."""

from html import escape

from fp4mix.evaluation.report import Report


def render_page(report: Report) -> str:
    return f"<!doctype html><title>{escape(report.source)}</title>"
