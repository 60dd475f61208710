"""A table of figures against their targets."""

from typing import NamedTuple


class Row(NamedTuple):
    what: str
    value: float
    #: The range that meets the target, if it has one.
    least: float | None = None
    most: float | None = None

    def verdict(self) -> str:
        if self.least is not None:
            return f">= {self.least:g}  {'met' if self.value >= self.least else 'MISSED'}"
        if self.most is not None:
            return f"<= {self.most:g}  {'met' if self.value <= self.most else 'MISSED'}"
        return ""


def report(rows: list[Row]) -> int:
    """Prints them, and gives the exit status."""
    width = max(len(row.what) for row in rows)
    for row in rows:
        print(f"{row.what:{width}}  {row.value:9.2f}  {row.verdict()}")
    return int(any(row.verdict().endswith("MISSED") for row in rows))
