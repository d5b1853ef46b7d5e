"""The record of who wrote each line: an SQLite file of digests and coordinates, without any text."""

import os
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from htrkit.core.errors import UserError
from htrkit.document.geometry import Points

_LOCK_TIMEOUT_SECONDS = 60
_MAX_CANDIDATES = 8  # per lookup, so that a frequent text or page name does not load every page
_SCHEMA = """
CREATE TABLE IF NOT EXISTS pages (
    id INTEGER PRIMARY KEY, image TEXT, name TEXT, recognizer TEXT, width REAL, height REAL,
    UNIQUE (image, name, recognizer, width, height));
CREATE TABLE IF NOT EXISTS lines (page INTEGER, source TEXT, digest TEXT, points BLOB,
    UNIQUE (page, source, digest, points));
CREATE INDEX IF NOT EXISTS pages_by_name ON pages (name);
CREATE INDEX IF NOT EXISTS lines_by_digest ON lines (digest, page);
"""


class PageKey(NamedTuple):
    image: str  # this field and the next two are digests
    name: str
    recognizer: str
    width: float  # 0 if the page declares no size
    height: float


class StoredLine(NamedTuple):
    source: str  # a TextSource
    digest: str
    points: Points  # [4, 2]: two opposite corners of the bounding box, and the ends of the baseline


def get_store_path() -> Path:
    return Path(os.environ.get("HTRKIT_STATE_DIRECTORY") or ".htrkit", "provenance.sqlite")


@contextmanager
def _open_transaction() -> Iterator[sqlite3.Connection]:
    path = get_store_path()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, _LOCK_TIMEOUT_SECONDS)) as connection, connection:
            connection.executescript(_SCHEMA)
            yield connection
    except (sqlite3.Error, OSError) as error:
        raise UserError(
            f"{path}: cannot use this record of model-labelled lines ({error}); restore it from a backup, "
            "or set HTRKIT_STATE_DIRECTORY to a writable directory"
        ) from error


def add_lines(key: PageKey, lines: Iterable[StoredLine]) -> None:
    if not (rows := [(line.source, line.digest, line.points.tobytes()) for line in lines]):
        return
    with _open_transaction() as connection:
        connection.execute("INSERT OR IGNORE INTO pages VALUES (NULL, ?, ?, ?, ?, ?)", key)
        query = "SELECT id FROM pages WHERE (image, name, recognizer, width, height) = (?, ?, ?, ?, ?)"
        (page_id,) = connection.execute(query, key).fetchone()
        connection.executemany("INSERT OR IGNORE INTO lines VALUES (?, ?, ?, ?)", ((page_id, *row) for row in rows))


def find_candidate_pages(key: PageKey, digests: Iterable[str]) -> list[tuple[PageKey, list[StoredLine]]]:
    """Return the stored pages that have the image or name of `key`, or the most of `digests`."""
    if not get_store_path().exists():
        return []
    with _open_transaction() as connection:

        def select_ids(query: str, value: str) -> list[int]:
            return [row[0] for row in connection.execute(query, (value,))]

        latest = f"ORDER BY 1 DESC LIMIT {_MAX_CANDIDATES}"
        query = f"SELECT DISTINCT page FROM lines WHERE digest = ? AND source = 'htrkit' {latest}"
        hit_counts = Counter(page_id for digest in digests for page_id in select_ids(query, digest))
        page_ids = {page_id for page_id, _ in hit_counts.most_common(_MAX_CANDIDATES)}
        page_ids.update(select_ids("SELECT id FROM pages WHERE image = ?", key.image))
        page_ids.update(select_ids(f"SELECT id FROM pages WHERE name = ? {latest}", key.name))
        pages = []
        for page_id in sorted(page_ids):
            stored_key = PageKey(*connection.execute("SELECT * FROM pages WHERE id = ?", (page_id,)).fetchone()[1:])
            rows = connection.execute("SELECT source, digest, points FROM lines WHERE page = ?", (page_id,))
            lines = [
                StoredLine(source, digest, np.frombuffer(points, np.float32).reshape(4, 2))
                for source, digest, points in rows
            ]
            pages.append((stored_key, lines))
        return pages
