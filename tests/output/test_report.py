import math
from html.parser import HTMLParser

import pytest

from fp4mix.errors import InputError
from fp4mix.output.report import (
    REPORT_NAME,
    REPORT_PAGE_NAME,
    ActivationRange,
    ExpertTokens,
    MatrixError,
    Report,
    read_report,
    write_report,
)
from fp4mix.output.report_chart import BOTTOM, TOP, layer_chart
from fp4mix.output.report_page import render_page
from tests.support.sample_records import bolt_sized_report, quality, variant_report


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.addresses, self.texts = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, data):
        if data.strip():
            self.texts.append(" ".join(data.split()))


def matrix(name="up", layer=0, component="mlp", weight_error=0.1, **rest):
    return MatrixError(
        name=name, layer=layer, component=component, format="fp8", bits=8, weight_error=weight_error, **rest
    )


def page_of(**fields):
    return Page(render_page(Report(source="tiny", variants=[variant_report(**fields)])))


def test_a_report_of_bolts_size_makes_a_small_self_contained_page(tmp_path):
    report = Report(source="bolt", variants=[bolt_sized_report()])
    assert len(report.variants[0].matrices) >= 27_728
    write_report(tmp_path, report)
    assert read_report(tmp_path) == report
    html = (tmp_path / REPORT_PAGE_NAME).read_text(encoding="utf-8")
    assert len(html) < 100_000
    page = Page(html)
    assert all(address.startswith("#") for address in page.addresses)
    assert not page.tags & {"script", "link", "img"}
    assert max(report.variants[0].matrices, key=lambda row: row.output_error).name in page.texts


def test_the_page_shows_the_figures():
    page = page_of(
        matrices=[
            matrix(weight_error=0.01),
            matrix(weight_error=0.07),
            matrix(layer=None, component="lm_head"),
        ],
        experts=[ExpertTokens(layer=3, tokens=[0, 40, 0, 900, 7])],
        activations=[ActivationRange(name="down", layer=2, component="mlp", amax=1234.0)],
        quality=quality(0.0321),
    )
    # The root mean square of 1% and 7%.
    assert "mlp, layer 0: 5%" in page.texts
    assert {"0.0321 ± 0.0010", "87.5%", "idlest expert, layer 3: 0", "mlp, layer 2: 1,234"} <= set(page.texts)
    assert (
        "Of 5 experts, 2 saw no calibration token. The median expert saw 7, and the busiest 900."
        in page.texts
    )


def test_an_empty_report_says_that_nothing_is_measured():
    page = page_of()
    assert "not measured: run" in page.texts
    assert "svg" not in page.tags


def test_names_stay_text():
    name = '</title><script src="x">{{ 7 * 7 }}'
    page = page_of(
        name=name, warnings=[name], matrices=[matrix(name, component=name)], quality=quality(text=name)
    )
    assert "script" not in page.tags
    assert page.texts.count(name) == 6


@pytest.mark.parametrize(
    "values", [[0.0], [5.0], [0.1, 0.1], [0, 1e-30, 3e30], [0.094, 0.095], [1, math.inf, math.nan]]
)
def test_any_values_fit_the_chart_in_order(values):
    chart = layer_chart({"line": dict(enumerate(values))})
    heights = [point.y for point in chart.lines["line"]]
    assert len(heights) == sum(map(math.isfinite, values))
    assert heights[0] <= BOTTOM and heights == sorted(heights, reverse=True) and heights[-1] >= TOP
    assert 2 <= len(chart.y_ticks) <= 12


def test_an_infinite_perplexity_reads_back(tmp_path):
    write_report(
        tmp_path, Report(source="tiny", variants=[variant_report(quality=quality(perplexity=math.inf))])
    )
    assert read_report(tmp_path).variants[0].quality.perplexity == math.inf


def test_a_report_may_be_absent_but_not_damaged(tmp_path):
    assert read_report(tmp_path) is None
    (tmp_path / REPORT_NAME).write_text("{")
    with pytest.raises(InputError, match="Restore or delete it"):
        read_report(tmp_path)
