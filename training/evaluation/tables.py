"""Metrics as a person reads them."""

from collections.abc import Mapping

from rich import box
from rich.table import Column, Table


def show(figure: float) -> str:
    """Four digits, for a percentage and for an error of 0.1760 alike."""
    return f"{figure:#.4g}"


def shown(figures: Mapping[str, float]) -> dict[str, str]:
    return {name: show(value) for name, value in figures.items()}


def figure_table(title: str, columns: Mapping[str, Mapping[str, str]]) -> Table:
    """A row for each of the first column's figures. Other columns may lack some."""
    table = Table(title, *(Column(name, justify="right") for name in columns), box=box.SIMPLE)
    for metric in next(iter(columns.values())):
        table.add_row(metric, *(cells.get(metric, "") for cells in columns.values()))
    return table
