"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

SpecArgument = Annotated[Path, Argument(metavar="SPEC", help="A YAML spec.")]
RunArgument = Annotated[Path, Argument(metavar="RUN", help="A run directory.")]
RowsArgument = Annotated[Path, Argument(help="A file of rows, or - for standard input.")]
OUTPUT_HELP = "A file to write, in the format of its suffix. Default, or -: standard output."
OutputOption = Annotated[Path | None, Option("--output", "-o", readable=False, help=OUTPUT_HELP)]
SetOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a key of the spec.")
]
AllowOption = Annotated[
    list[str] | None,
    Option("--allow-module", metavar="NAME", help="Allow this module's estimators or weights."),
]
KeepOption = Annotated[
    list[str] | None, Option(metavar="COLUMN", help="Copy this column to the output.")
]
SheetOption = Annotated[str | None, Option(help="The sheet of a workbook.")]
EncodingOption = Annotated[
    str | None, Option(help="The encoding of a text file, such as cp932. Default: detected.")
]
DateFormatOption = Annotated[
    str | None, Option(help="A date pattern such as %d/%m/%Y, or `excel` for serial numbers.")
]
DecimalOption = Annotated[str | None, Option(help="The decimal mark, '.' or ','.")]
LevelOption = Annotated[
    float | None, Option(help="The level of the intervals, such as 0.8. Default: the run's.")
]
