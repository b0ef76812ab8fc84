"""The report's table of a run's date, data, versions and constraints."""

from evorun.report.text_tables import Cells
from evorun.tasks.run_metadata import RunMetadata

NOT_RECORDED = "not recorded"


def build_provenance_cells(metadata: RunMetadata) -> Cells:
    """Return rows of a heading and a value. A run of evorun 0.2.0 or earlier lacks some values."""
    spec, provenance, versions = metadata.spec, metadata.provenance, metadata.versions
    date = row_count = NOT_RECORDED
    sources = [spec[key] for key in ("data.name", "data.path", "data.test_path") if spec.get(key)]
    if provenance:
        date = provenance.started.replace("T", " ").replace("Z", " UTC")
        row_count = f"{provenance.row_count:,}"
        versions = versions | {"Python": provenance.python_version}
        files = [
            f"{file.name}, SHA-256 {file.sha256}" if file.sha256 else file.name
            for file in provenance.files
        ]
        has_training_file = spec.get("data.name") or spec.get("data.path")
        sources = [*([spec["data.name"]] if spec.get("data.name") else []), *files]
        sources = sources if has_training_file else ["a data frame", *sources]
    return [
        ["Date", date],
        *(["Data", str(source)] for source in sources or ["a data frame"]),
        ["Rows", row_count],
        ["Hash of the parsed table", metadata.data_hash or NOT_RECORDED],
        ["Versions", ", ".join(f"{name} {version}" for name, version in versions.items())],
        *(["Constraint", text] for text in _list_constraints(metadata) or ["none"]),
    ]


def _list_constraints(metadata: RunMetadata) -> list[str]:
    spec, output = metadata.spec, "The prediction"
    if metadata.decision:
        output = f"The probability of {metadata.decision.positive!r}"
    constraints = []
    if exposure := spec.get("data.exposure"):
        constraints.append(f"{output} is proportional to {exposure!r}.")
    for key, direction in spec.items():
        if (name := key.removeprefix("data.monotone.")) != key:
            verb = "decreases" if direction == "increasing" else "increases"
            constraints.append(f"{output} never {verb} as {name!r} increases.")
    return constraints
