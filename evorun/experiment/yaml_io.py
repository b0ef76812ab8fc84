"""YAML parsing that records each key's line, and YAML formatting."""

import re
from typing import Any

import yaml
from yamlcore import CoreDumper, CoreLoader

from evorun.errors import InputError, Key

MAX_DEPTH = 32
MAX_VALUES = 500_000  # after aliases are expanded
# These keys under `data` keep their spelling: `target: 007` names a column, not the number 7.
TEXT_KEYS = (
    "name", "path", "sheet", "target", "drop", "positive", "weight", "sigma", "exposure",
    "test_path", "group", "time", "series", "hierarchy", "known_ahead", "static", "mask",
)  # fmt: skip
# In an indent or beside YAML's punctuation. Within a name, a quoted text or a comment it is text.
NO_BREAK_SPACE = re.compile(r"""[ -]*\xa0|[^#'"]*([:,{\[] *\xa0|\xa0[:#}\]])""")


class YamlParser:
    """Parses one text. `origin` is a file name, or an option such as --set."""

    def __init__(self, text: str, origin: str, *, is_file: bool) -> None:
        self.locations: dict[Key, str] = {}
        self._text = text
        self._origin = origin
        self._is_file = is_file
        self._value_count = 0

    def parse_value(self, key: Key = ()) -> Any:
        """Return the text's value. `key` is its position in the spec."""
        self._reject_no_break_spaces()
        try:
            self._check_depth()
            loader = CoreLoader(self._text)
            root = loader.get_single_node()
            return None if root is None else self._build_value(root, key, loader)
        except InputError:
            raise
        except (yaml.YAMLError, ValueError, KeyError) as error:
            mark = getattr(error, "problem_mark", None)
            problem = f"this is not valid YAML: {getattr(error, 'problem', error)}."
            if re.search(r"^ *\t", self._text, re.MULTILINE):
                problem += " Indent with spaces, not tabs."
            raise self._build_error(mark.line if mark else 0, problem) from None

    def _reject_no_break_spaces(self) -> None:
        for line, text in enumerate(self._text.splitlines()):
            if NO_BREAK_SPACE.match(text):
                raise self._build_error(
                    line,
                    "this line has a no-break space, as text from a web page often does. Type "
                    "plain spaces in its indent and after `:`, `-` and `,`",
                )

    def _check_depth(self) -> None:
        """Reject deep nesting before the recursive loader reads the text."""
        depth = 0
        for event in yaml.parse(self._text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            if depth > MAX_DEPTH:
                problem = f"it is nested more than {MAX_DEPTH} levels deep"
                raise self._build_error(event.start_mark.line if event.start_mark else 0, problem)

    def _build_value(self, node: yaml.Node, key: Key, loader: Any) -> Any:
        self._value_count += 1
        if self._value_count > MAX_VALUES or len(key) > MAX_DEPTH:
            problem = f"its aliases expand past {MAX_VALUES:,} values or {MAX_DEPTH} levels"
            raise self._build_error(node.start_mark.line, problem)
        if isinstance(node, yaml.ScalarNode):
            value = loader.construct_object(node)
            return node.value if value is not None and _is_text_key(key) else value
        if isinstance(node, yaml.SequenceNode):
            items = []
            for index, item in enumerate(node.value):
                self.locations[(*key, index)] = self._format_location(item.start_mark.line)
                items.append(self._build_value(item, (*key, index), loader))
            return items
        mapping: dict[str, Any] = {}
        for name, item in node.value:
            if not isinstance(name.value, str):
                raise self._build_error(name.start_mark.line, "a key must be a scalar")
            if name.value in mapping:
                raise self._build_error(name.start_mark.line, f"duplicate key {name.value!r}")
            self.locations[(*key, name.value)] = self._format_location(name.start_mark.line)
            mapping[name.value] = self._build_value(item, (*key, name.value), loader)
        return mapping

    def _format_location(self, line: int) -> str:
        """`line` counts from 0, as YAML's marks do."""
        return f"{self._origin}:{line + 1}" if self._is_file else self._origin

    def _build_error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self._format_location(line)}: {problem}", code="invalid_yaml")


def parse_key(name: str) -> Key:
    """Split a key such as `engine.reservoir.0`. Swept keys and column names may contain dots."""
    for section in ("sweep.", "data.columns.", "data.monotone.", "data.units."):
        if name.startswith(section):
            return tuple(name.split(".", section.count(".")))
    parts = name.split(".")
    return tuple(int(part) if part.isdecimal() and parts[0] == "engine" else part for part in parts)


def to_yaml(values: Any, width: int = 100) -> str:
    return yaml.dump(
        values,
        Dumper=_Dumper,
        sort_keys=False,
        allow_unicode=True,
        default_flow_style=None,
        width=width,
    )


class _Dumper(CoreDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _is_text_key(key: Key) -> bool:
    if key[:1] == ("sweep",) and len(key) > 1:
        key = (*parse_key(str(key[1])), *key[3:])
    if key[:2] == ("engine", "graph") and key[2:3] == ("edges",):
        return True
    return len(key) > 1 and key[0] == "data" and key[1] in TEXT_KEYS
