"""The manual's examples are executed, and must show what is really printed."""

import math
import re
import runpy
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import ROOT, require_dataset, run_cli

from evorun.learners.learner import TrainingSet
from evorun.learners.registry import ALL_FAMILIES, create_learner
from evorun.losses import SquaredError
from evorun.metrics import METRICS, TargetData
from evorun.storage.codec import Decoder, Encoder

DOCS = ROOT / "docs"
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"^(?:\$ )?evorun (.*)\n((?:(?!\$ |evorun ).*\n)*)", re.MULTILINE)
# The parts of a date, a time or a name such as x[t-1] are text, not numbers.
NUMBER = r"(?<![\w:.-])(-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]\d+)?)(?![\w:-]|\.\d)"
SCORE_TOLERANCE = 0.02  # relative; seeded scores differ slightly between processors
FORMULA_TOLERANCE = 0.01


def is_printed(documented, output):
    """Whether a line of the manual is part of the output, but for small changes in its numbers."""
    parts = re.split(NUMBER, documented.strip())
    words = [re.escape(part) for part in parts[::2]]
    pattern = re.sub(r"(\\ )+", r"\\s+", NUMBER.join(words))
    pattern = re.sub(r"(\\-){3,}", "-+", pattern)  # a table's rule is as wide as its cells
    tolerance = FORMULA_TOLERANCE if "=" in documented else SCORE_TOLERANCE

    def is_near(expected_number, actual_number):
        expected_number, actual_number = (
            float(text.replace(",", "")) for text in (expected_number, actual_number)
        )
        return math.isclose(expected_number, actual_number, rel_tol=tolerance)

    matches = re.finditer(pattern, output)
    return any(all(map(is_near, parts[1::2], match.groups(), strict=True)) for match in matches)


def run_examples(text):
    """Save each named spec, and run the code and the commands."""
    for file in DOCS.glob("examples/*.csv"):
        shutil.copy(file, ".")
    blocks = BLOCK.findall(text)
    for _, block in blocks:
        if named := re.match(r"# (\S+\.yaml)", block):
            Path(named[1]).write_text(block)
    code = [(kind, block) for kind, block in blocks if kind in ("python", "sh", "console")]
    assert code
    names = {}
    for language, block in code:
        if language == "python":
            exec(block, names)
            continue
        for command, documented in COMMAND.findall(block):
            result = run_cli(*shlex.split(command, comments=True))
            output = result.err + result.out
            for line in documented.splitlines():
                assert line == "..." or is_printed(line, output), f"{line}\nis not in\n{output}"
    return names


@pytest.mark.parametrize(
    ("documented", "expected"),
    [
        ("| rmse | 1,210 |", True),
        ("| rmse | 1,250 |", False),
        ("covered 91%", True),
        ("covered 89%", False),
        ("| mae | 1,200 |", False),
        ("2024-05-20,-3.03", True),
        ("2024-05-21,-3.03", False),
        ("2024-05-20,3.03", False),
        ("y = 1.84 * x^1.5", True),
        ("y = 1.84 * x^1.4", False),
    ],
)
def test_output_comparison_tolerates_only_small_differences(documented, expected):
    output = "| rmse   |  1,200 |\n2024-05-20,-3.0\ny = 1.841 * x^1.5\ncovered 92%"
    assert is_printed(documented, output) is expected


@pytest.mark.parametrize(
    "page",
    [
        "your-data",
        "forecasting",
        "deployment",
        "planning",
        "demand",
        "formulas",
        "constraints",
        "sweeps",
        "python",
        "research",
    ],
)
@pytest.mark.slow
def test_guide_examples_run(page):
    run_examples((DOCS / f"{page}.md").read_text())


@pytest.fixture
def architecture_examples():
    return SimpleNamespace(**run_examples((DOCS / "architecture.md").read_text()))


def test_example_learner_and_metric_work_once_registered(architecture_examples, monkeypatch):
    monkeypatch.setitem(ALL_FAMILIES, "lasso", architecture_examples.LassoLearner)
    monkeypatch.setitem(METRICS, "median_error", architecture_examples.median_error)
    x = np.random.default_rng(0).normal(size=(200, 3))
    y = x @ [2.0, 0.0, -1.0]
    model = create_learner("lasso", {"alpha": 1e-4}).fit(TrainingSet(x, y, SquaredError()))
    np.testing.assert_allclose(model.predict(x)[:, 0], y, atol=0.01)
    score = TargetData(y).compute_score("median_error", y[:, None] + 3)
    assert score == pytest.approx(3)


def test_example_derivatives_match_finite_differences(architecture_examples):
    loss, operator = architecture_examples.PseudoHuber(), architecture_examples.softsign
    x, step = np.linspace(-2, 3, 8)[:, None], 1e-6
    targets = np.zeros_like(x)
    change = loss.compute_loss(x + step, targets) - loss.compute_loss(x, targets)
    np.testing.assert_allclose(loss.compute_gradient(x, targets)[:, 0], change / step, rtol=1e-4)
    change = operator.function(x + step) - operator.function(x)
    np.testing.assert_allclose(operator.derivative(x, operator.function(x)), change / step, 1e-4)


def test_example_saved_class_is_validated(architecture_examples):
    smoother_class, encoder = architecture_examples.Smoother, Encoder()
    valid = encoder.encode_value(smoother_class(np.ones((2, 3)), np.zeros(2)))
    invalid = encoder.encode_value(smoother_class(np.ones((2, 3)), np.zeros(5)))
    assert Decoder(encoder.arrays, []).decode_value(valid, smoother_class).weights.shape == (2, 3)
    with pytest.raises(ValueError, match="steps"):
        Decoder(encoder.arrays, []).decode_value(invalid, smoother_class)


@pytest.mark.examples
def test_the_readme_shows_real_output():
    run_examples((ROOT / "README.md").read_text())


@pytest.mark.examples
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=require_dataset(name))
        for name in ("anuran", "parking_birmingham", "laser")
    ],
)
def test_the_worked_examples_show_real_output(name):
    sections = (DOCS / "worked-examples.md").read_text().split("\n## ")
    (section,) = (text for text in sections if f"name: {name}" in text)
    run_examples(section)


@pytest.mark.parametrize("page", ["spec.md", "commands.md"])
def test_generated_pages_are_current(page):
    generate = runpy.run_path(str(DOCS / "reference.py"))["PAGES"][page]
    assert (DOCS / page).read_text() == generate(), "run `make docs`"


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_links_resolve():
    for page in (*ROOT.glob("*.md"), *DOCS.glob("*.md"), *ROOT.glob("results/*.md")):
        text = BLOCK.sub("", page.read_text())
        for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", text):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            assert not anchor or anchor in list_anchors(target), f"{page.name}: {file}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in readme] == []
