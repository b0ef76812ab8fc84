from html import escape

import numpy as np
import pytest
from markdown_it import MarkdownIt

from evorun.formatting import format_number
from evorun.report.text_tables import TextTable, format_percent, format_score, to_markdown

LABELS = [
    "<img src=x>",
    "\\<b>bold\\</b>",
    "<!-- comment -->",
    "[link](page.html)",
    "![image](chart.png)",
    "[name]: page.html",
    "**bold** and *italic*",
    "_private_ and __init__",
    "~~old~~",
    "a|b\\|c",
    "&lt; &#35;",
    "# heading",
    "- item",
    "1. item",
    "> quote",
    "```",
    "C:\\data\\",
]


def render_html(blocks):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(to_markdown(blocks))


@pytest.mark.parametrize("label", LABELS)
def test_label_renders_as_literal_text(label):
    html = render_html([TextTable([["name"], [label]]), label, f"The class '{label}' is rare."])
    text = escape(label, quote=False)
    assert f"<td>{text}</td>" in html
    assert f"<p>{text}</p>" in html
    assert f"<p>The class '{text}' is rare.</p>" in html


def test_only_code_spans_outside_labels_render_as_code():
    html = render_html(["The run's class '`a`' is rare. Set `threshold`."])
    assert html == "<p>The run's class '`a`' is rare. Set <code>threshold</code>.</p>\n"


def test_line_break_stays_inside_its_cell():
    assert "<td>a b</td>" in render_html([TextTable([["name"], ["a\nb"]])])


def test_ordinary_text_is_not_escaped():
    text = "log_loss of 2 * [shop is north] - x^2 (95% interval -1 to 3) in R&D, for $5."
    assert to_markdown([text]) == f"{text}\n"


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (format_number(3184.2, 3), "3,184"),
        (format_number(-0.0), "0"),
        (format_number(0.000012345, 3), "0.0000123"),
        (format_number(999.96), "1,000"),
        (format_number(2.5e-12), "2.5×10⁻¹²"),
        (format_score(-1e-9, "r2"), "0.0000"),
        (format_score(-0.001, "gain_best"), "0.00"),
        (format_score(np.nan, "r2"), ""),
        (format_percent(0.948, 1), "94.8%"),
        (format_percent(0.9996), "99.96%"),
        (format_percent(0.002), "0.2%"),
        (format_percent(1.0), "100%"),
    ],
)
def test_number_formatting(written, expected):
    assert written == expected


def test_formatted_number_keeps_significant_digits():
    rng = np.random.default_rng(0)
    for value in rng.choice([-1, 1], 500) * 10 ** rng.uniform(-6, 15, 500):
        assert float(format_number(value).replace(",", "")) == pytest.approx(value, rel=5e-4)
