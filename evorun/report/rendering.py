"""Jinja rendering. All values are autoescaped but charts and messages, which escape their text."""

import re
from dataclasses import dataclass
from functools import cache
from html import escape
from pathlib import Path
from typing import Any

import jinja2
from jinja2.runtime import Markup

from evorun.export.diagrams import BOX_WIDTH
from evorun.formatting import format_number
from evorun.report.text_tables import format_percent

TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    text: str  # the formatted value


@dataclass(frozen=True)
class Figure:
    """An SVG chart or a list of bars, with a title and a caption."""

    title: str
    caption: str = ""
    svg: str | None = None
    bars: list[Bar] | None = None


def format_message(text: str) -> Markup:
    """Return `text` as HTML, with its `keys` as code."""
    return Markup(re.sub(r"`([\w.]+)`", r"<code>\1</code>", escape(text, quote=False)))


def render_template(template: str, **values: Any) -> str:
    return _get_environment().get_template(template).render(**values)


@cache
def _get_environment() -> jinja2.Environment:
    """Return the shared environment, which keeps its compiled templates."""
    loader = jinja2.FileSystemLoader(TEMPLATE_DIRECTORY)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.filters |= {f.__name__: f for f in (format_percent, format_message, format_number)}
    environment.globals["box_width"] = BOX_WIDTH
    return environment
