"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Set a recipe field by dotted key. Repeatable."),
]
EnvName = Annotated[str | None, Option(metavar="NAME", help="An environment's short name or id.")]
Controller = Annotated[
    str | None, Option(metavar="NAME", help="A name from `rlkit list`, or module:Class.")
]
Run = Annotated[Path, Argument(help="A run directory.")]
Best = Annotated[bool, Option("--best", help="Use the best policy instead of the last.")]
Episodes = Annotated[int, Option(help="The number of episodes.")]
TrustFlag = Annotated[bool, Option("--trust", help="Import the modules that the run names.")]
Own = Annotated[int | None, Option(metavar="MMSI", help="AIS: the own ship.")]
Start = Annotated[str | None, Option(metavar="TIME", help="AIS: the start time, in UTC.")]
End = Annotated[str | None, Option(metavar="TIME", help="AIS: the end time, in UTC.")]
