"""A format-independent table of strings, and the functions that format its cells."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

MISSING_VALUE = "–"
RANK_NOTE = "Bold: the lowest CER. Underlined: the second lowest."


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)  # empty, or the family of each row
    ranks: list[list[int]] = field(default_factory=list)  # empty, or for each cell: 1 best, 2 second best, else 0

    @property
    def has_ranks(self) -> bool:
        return any(map(any, self.ranks))

    def iterate_rows(self) -> Iterator[tuple[str, list[tuple[str, int]]]]:
        """Yield the heading of the group that starts at each row, or "", and the row's cells with their ranks."""
        for index, row in enumerate(self.rows):
            starts_group = self.groups and self.groups[index] not in self.groups[:index]
            ranks = self.ranks[index] if self.ranks else [0] * len(row)
            yield self.groups[index] if starts_group else "", list(zip(row, ranks, strict=True))


@dataclass(frozen=True)
class Cell:
    text: str = MISSING_VALUE
    cer: float | None = None  # None if the cell is not ranked
    line_mean: bool = False  # a CER is ranked only against those of the same kind


def build_ranked_table(
    title: str, header: list[str], rows: Sequence[Sequence[Cell]], notes: list[str], groups: Sequence[str] = ()
) -> Table:
    """Rank the cells of each column, as displayed. The last of a column's cells gets no rank, however few they are."""

    def rank_cell(cell: Cell, column: Sequence[Cell]) -> int:
        cers = [round(other.cer, 1) for other in column if other.cer is not None and other.line_mean == cell.line_mean]
        if cell.cer is None:
            return 0
        rank = sorted(set(cers)).index(round(cell.cer, 1)) + 1
        return rank if rank <= min(2, len(set(cers)) - 1) else 0

    columns = list(zip(*rows, strict=True))
    ranks = [list(map(rank_cell, row, columns)) for row in rows]
    texts = [[cell.text for cell in row] for row in rows]
    return Table(title, header, texts, notes, list(groups) if len(set(groups)) > 1 else [], ranks)


def format_number(value: float | None, format_spec: str) -> str:
    return MISSING_VALUE if value is None else format(value, format_spec)


def format_with_interval(value: float, interval: list[float]) -> str:
    return "{:.1f} ({:.1f}–{:.1f})".format(value, *interval)


def group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)
