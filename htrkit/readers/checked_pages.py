"""Select the pages that the user has checked, by name or pattern."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import PurePath

from htrkit.core.errors import UserError
from htrkit.document.page import Page
from htrkit.provenance.recording import mark_as_checked
from htrkit.readers.file_index import normalize_name


def mark_checked_pages(pages: list[Page], patterns: Iterable[str]) -> list[Page]:
    """Match each pattern with the page names, and with the trailing components of their XML and image paths."""
    checked_indices = set()
    for pattern in patterns:
        key = normalize_name(PurePath(pattern.replace("\\", "/")).as_posix())
        indices = [index for index, page in enumerate(pages) if key == normalize_name(page.name)]
        indices = indices or [index for index, page in enumerate(pages) if key in _list_names(page, key)]
        if len(indices) > 1:
            names = ", ".join(pages[index].name for index in indices[:5])
            raise UserError(f"--checked {pattern}: names several pages ({names}); use these names, or a pattern")
        indices = indices or [
            index for index, page in enumerate(pages) if any(fnmatchcase(name, key) for name in _list_names(page, key))
        ]
        if not indices:
            hint = f"the pages have names such as {pages[0].name}" if pages else "it applies to ALTO and PAGE files"
            raise UserError(f"--checked {pattern}: matches no page; {hint}")
        checked_indices.update(indices)
    return [mark_as_checked(page) if index in checked_indices else page for index, page in enumerate(pages)]


def _list_names(page: Page, pattern: str) -> set[str]:
    """Return the page's name, and the ends of its paths with as many components as `pattern` has."""
    names = {page.name}
    for path in filter(None, (page.source_path, page.image_path)):
        ending = PurePath(*path.absolute().parts[-len(PurePath(pattern).parts or "_") :])
        names |= {ending.as_posix(), ending.with_suffix("").as_posix()}
    return set(map(normalize_name, names))
