"""Parses navigational statuses, as AIS codes or as text."""

import re

# Not under command, restricted, constrained by draught, fishing and sailing (Rule 18).
_HAMPERED = re.compile(r"^[23478]$|command|^nuc$|restricted|^ram$|constrained|fishing|sail")
_NOT_UNDER_WAY = re.compile(r"^[156]$|anchor|moor|aground")
_OTHER = re.compile(r"^(|0|9|1[0-5])$|engine|power|under ?way|unknown|defined|reserved|towing|sart")
STATUS_HINT = (
    "Expected an AIS status from 0 to 15, or one of: under way, not under command, restricted, "
    "fishing, sailing, at anchor, moored"
)


def is_hampered(status: str, under_way: bool = False) -> bool | None:
    """Return whether power-driven ships must keep clear, or None if `status` is unknown.

    With `under_way`, the statuses "at anchor", "moored" and "aground" are ignored.
    """
    text = re.sub(r"(?<=\d)[.,]0*$", "", status.strip().lower())
    if _NOT_UNDER_WAY.search(text):
        return not under_way
    return True if _HAMPERED.search(text) else False if _OTHER.search(text) else None
