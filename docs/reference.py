"""Writes spec.md and commands.md from the code. A test checks that they are current."""

import json
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from typer.main import get_command
from typer.testing import CliRunner

from evorun.cli.main import app
from evorun.experiment.spec import Spec, iter_sections
from evorun.learners.forest import ForestLearner
from evorun.learners.learner import Learner
from evorun.learners.preprocessing import PREPROCESSING_STYLES
from evorun.learners.registry import TABLE_FAMILIES
from evorun.search.edge.edge_presets import EDGE_PRESETS
from evorun.search.edge.edge_settings import EdgeSettings
from evorun.search.trees.tree_settings import PRESET_DEFAULTS as TREE
from evorun.search.trees.tree_settings import TreeSettings

PAPER = {EdgeSettings: EDGE_PRESETS["paper"].default_settings, TreeSettings: TREE["paper"]}
SPEC = """# Spec reference

`make docs` writes this page from the code. A spec is YAML 1.2, and needs only `data` and `engine`.
`--set engine.population=10` overrides any key. For checks and completion in an editor, run
`evorun schema > spec.schema.json`, and start the spec with
`# yaml-language-server: $schema=spec.schema.json`.
"""
MODELS = """
## Models

`model` takes one of these names. Every model also takes `prepare`, and `screen`: how many
features to keep, by what each alone says of the target.
[`learns_from`](engines.md#edges-that-carry-information)
names the models that it learns from. `sparse_linear`, `text_kernel` and `text_linear` take none of
the three. The last two and `tabicl` need [`engine.pretrained`](pretrained.md).

| Model | Settings, with defaults | `prepare` |
| --- | --- | --- |
"""
COMMANDS = """# Commands

`make docs` writes this page from the code. Results go to standard output, and progress and
messages to standard error. `evorun --install-completion` sets up a shell's completion.

| Exit status | Meaning |
| --- | --- |
| 0 | Success |
| 1 | The run failed, or missed an `expect` |
| 2 | An invalid spec, file or argument |
| 130 | Interrupted |

An error message ends with its code, such as `[unknown_key]`. Codes are stable; the wording is not.
In Python, the code is the attribute `code` of `evorun.errors.InputError` and `RunError`.

| Variable | Meaning | Default |
| --- | --- | --- |
| `EVORUN_DATA` | The named data sets' directory, which may be read-only | `~/.cache/evorun/data` |
| `EVORUN_CACHE` | The fit cache's directory | `~/.cache/evorun/fits` |
| `EVORUN_CACHE_MB` | Its size limit. The least recently used fits are evicted. | 4096 |
| `EVORUN_WEIGHTS` | A directory with copies of pretrained weights, for offline use | |

## Input and output

To read from standard input, give `-` as the file. `-o` chooses the output and its format:

| `-o` | Result |
| --- | --- |
| Omitted, `-` or `/dev/stdout` | Standard output, so `>> log` appends |
| `x.csv`, `x.tsv`, `x.parquet` | A table in that format |
| `x.py`, `x.tex`, `x.dot` | An export, if the suffix matches its format |
| A further `.gz`, `.bz2` or `.xz` | Compressed |
| No suffix, `.txt`, `.out`, `.dat`, `.log` or `.tmp` | CSV, or the export's text |
| Any other suffix, such as `.xlsx` | Refused |
| An input, a file of any run, or this run's spec or training data | Refused |

In CSV and TSV, text that a spreadsheet would run as a formula gets an apostrophe before it, also
after a semicolon, tab or line break within a cell. Control characters in names and cells appear as
`?` on a terminal, in messages and in the report. A table that goes to a file or a pipe keeps them.
"""


def list_choices(schema: Any) -> list[str]:
    if not isinstance(schema, dict):
        return []
    inner = [
        *schema.get("anyOf", []),
        *map(schema.get, ("items", "additionalProperties", "propertyNames")),
    ]
    return [*schema.get("enum", []), *(choice for part in inner for choice in list_choices(part))]


def format_value(value: Any) -> str:
    return json.dumps(value).replace('"', "")


def format_default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default_factory or field.default in (None, [], {}):
        return ""
    return f"`{format_value(field.default)}`"


def format_description(field: FieldInfo, schema: dict[str, Any]) -> str:
    text = " ".join(field.description.split())
    options = ", ".join(f"`{choice}`" for choice in list_choices(schema))
    return f"{text} Choices: {options}." if options else text


def format_section(path: tuple[str, ...], model: type[BaseModel], schema: dict[str, Any]) -> str:
    keys = ".".join(str(part) for part in path if part not in ("edge", "tree"))
    title = f"`{keys}`" if keys else "Top level"
    paper = PAPER.get(model, {})
    if paper:
        title += f" with `kind: {path[1]}`"
    text = f"\n## {title}\n\n{model.__doc__}\n\n| Key | Default | Meaning |\n| --- | --- | --- |\n"
    for name, field in model.model_fields.items():
        defaults = format_default(field)
        if name in paper:
            defaults += f" (`paper`: `{format_value(paper[name])}`)"
        text += f"| `{name}` | {defaults.strip()} | {format_description(field, schema[name])} |\n"
    return text


def format_family_row(name: str, family: type[Learner]) -> str:
    if issubclass(family, ForestLearner):
        settings = f"Those of `{family.class_prefix.rpartition('.')[2]}Classifier` or its regressor"
    else:
        settings = ", ".join(
            f"`{field.name}: {format_value(getattr(family(), field.name))}`"
            for field in fields(family)
            if not field.kw_only  # pretrained weights are not a setting
        )
    return f"| `{name}` | {settings} | `{family.default_preprocessing}` |\n"


def render_spec_page() -> str:
    known = Spec.model_json_schema()
    parts = [SPEC]
    for path, model in iter_sections():
        parts.append(
            format_section(path, model, known["$defs"].get(model.__name__, known)["properties"])
        )
    parts.append(MODELS)
    parts += [format_family_row(name, family) for name, family in TABLE_FAMILIES.items()]
    parts.append("\n| `prepare` | The model sees the table |\n| --- | --- |\n")
    parts += [f"| `{name}` | {text} |\n" for name, text in PREPROCESSING_STYLES.items()]
    return "".join(parts)


def render_commands_page() -> str:
    text = COMMANDS
    for command in get_command(app).commands:
        result = CliRunner().invoke(
            app, [command, "--help"], prog_name="evorun", terminal_width=100
        )
        usage = re.sub(r"(Options:\n(?=.*\n(\n|$)))?  -h, --help.*\n\n?", "", result.output)
        text += f"\n## {command}\n\n```text\n{usage.strip()}\n```\n"
    return text


PAGES = {"spec.md": render_spec_page, "commands.md": render_commands_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (Path(__file__).parent / name).write_text(page())
