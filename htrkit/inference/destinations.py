"""Where `transcribe` writes: a stream, one file, or a file per page. The last two resume after a kill."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

from htrkit.core.archives import compute_checksum
from htrkit.core.errors import SkippedItem, UserError
from htrkit.core.filesystem import lock_directory, remove_path, require_new_path, write_atomically
from htrkit.core.output_ledger import OutputState, get_output_state, require_replaceable
from htrkit.document.line_group import LineGroup
from htrkit.inference.inputs import InputGroup
from htrkit.inference.progress_store import (
    GroupRecord,
    GroupSummary,
    compute_digest,
    compute_signature,
    read_record,
    write_record,
)
from htrkit.readers.output_markers import mark_outputs, read_output_names
from htrkit.readers.page_images import PageImage
from htrkit.writers.fragments import StoredFragment
from htrkit.writers.registry import FileWriter

_PROGRESS_NAME = ".htrkit-progress"
_EDITED_REASON = "was edited, so it is not replaced; to refresh its model-labelled lines, transcribe it to another -o"


@dataclass(frozen=True)
class OutputOptions:
    path: Path
    force: bool
    input_paths: set[Path]  # resolved
    command_digest: str  # of the arguments that determine the output
    settings_digest: str  # of those and of the models' weights


class Destination(Protocol):
    def lock(self) -> AbstractContextManager[None]:
        """The other methods are called inside this context."""

    def get_completed(self, group: InputGroup) -> GroupSummary | None:
        """Return the summary of a group that needs no work."""

    def write_group(self, group: InputGroup, before: LineGroup, after: LineGroup, summary: GroupSummary) -> None:
        """`before` and `after` are the lines before and after recognition."""

    def finish(self, model_description: str) -> None: ...


@dataclass(frozen=True)
class CallbackDestination:
    consume: Callable[[LineGroup], object]

    def lock(self) -> AbstractContextManager[None]:
        return nullcontext()

    def get_completed(self, group: InputGroup) -> GroupSummary | None:
        return None

    def write_group(self, group: InputGroup, before: LineGroup, after: LineGroup, summary: GroupSummary) -> None:
        self.consume(after)

    def finish(self, model_description: str) -> None:
        pass


class FileDestination:
    """Stores a fragment per group in a hidden directory beside the file, until it assembles them."""

    def __init__(self, groups: Sequence[InputGroup], writer: FileWriter, options: OutputOptions) -> None:
        _require_output_file(options.path, options.input_paths)
        require_new_path(options.path, options.force)
        self._groups, self._writer, self._options = groups, writer, options
        self._directory = options.path.with_name(f"{_PROGRESS_NAME}-{compute_digest(options.path.name)[:8]}")
        self._signatures = {group.name: compute_signature(group, options.settings_digest) for group in groups}

    @contextmanager
    def lock(self) -> Iterator[None]:
        """The fragments outlive an interruption, but not a success or an invalid request."""
        with ExitStack() as cleanup, lock_directory(self._directory):
            try:
                yield
            except UserError:
                cleanup.callback(remove_path, self._directory)
                raise
            cleanup.callback(remove_path, self._directory)

    def get_completed(self, group: InputGroup) -> GroupSummary | None:
        record = read_record(self._get_path(group, ".json"))
        return record.summary if record and not record.summary.skipped else None  # a read error can be temporary

    def write_group(self, group: InputGroup, before: LineGroup, after: LineGroup, summary: GroupSummary) -> None:
        if after.encoded_image:
            _write_bytes(self._get_path(group, ".image"), after.encoded_image)
        record = GroupRecord(self._signatures[group.name], summary, self._writer.format_fragment(after))
        write_record(self._get_path(group, ".json"), record)

    def finish(self, model_description: str) -> None:
        fragments = [
            StoredFragment(
                partial(self._read_fragment, group),
                image_path if (image_path := self._get_path(group, ".image")).exists() else None,
                group.image_path,
                group.frame_index,
                self._directory,
            )
            for group in self._groups
        ]
        path = self._options.path
        mark_outputs(path.parent, [path])
        with write_atomically(path) as temporary_path:
            self._writer.assemble(fragments, temporary_path, model_description)
            require_new_path(path, self._options.force)  # it may have been edited during a long call

    def _read_fragment(self, group: InputGroup) -> str:
        if not (record := read_record(path := self._get_path(group, ".json"))):
            raise UserError(f"{path}: was removed while running; run the command again")
        return record.fragment

    def _get_path(self, group: InputGroup, suffix: str) -> Path:
        return self._directory / (self._signatures[group.name] + suffix)


class DirectoryDestination:
    """Writes a file per page. The same command updates its own unedited files when the model or a page changes."""

    def __init__(
        self,
        pages: Sequence[InputGroup],
        suffix: str,
        format_page: Callable[[LineGroup, LineGroup, str], bytes],  # (before, after, name of the page's image)
        options: OutputOptions,
    ) -> None:
        if options.path.is_file():
            raise UserError(f"--output {options.path}: expected a directory, found a file; specify another path")
        self._pages, self._suffix, self._format_page, self._options = pages, suffix, format_page, options
        self._completed: dict[str, GroupSummary] = {}

    @contextmanager
    def lock(self) -> Iterator[None]:
        with lock_directory(self._options.path):
            for page in self._pages:
                if summary := self._check_existing_output(page):
                    self._completed[page.name] = summary
            mark_outputs(self._options.path, [path for page in self._pages for path in self._list_paths(page)])
            yield

    def get_completed(self, group: InputGroup) -> GroupSummary | None:
        return self._completed.get(group.name)

    def write_group(self, group: InputGroup, before: LineGroup, after: LineGroup, summary: GroupSummary) -> None:
        assert group.image_path
        path, image_path = self._get_path(group, self._suffix), self._get_extracted_image_path(group)
        if not summary.has_page_image:
            return
        if get_output_state(path) not in (OutputState.MISSING, OutputState.UNCHANGED):  # during a long call
            summary.recognized_count = 0
            summary.skipped.append(SkippedItem(str(path), _EDITED_REASON))
            return
        # The record is incomplete until the file is in place, so a kill at any point repeats this page.
        record = GroupRecord("", summary, identity=self._compute_identity(group))
        write_record(self._get_record_path(group), record)
        if image_path:
            _write_bytes(image_path, after.encoded_image)
        _write_bytes(path, self._format_page(before, after, (image_path or group.image_path).name))
        record.signature = compute_signature(group, self._options.settings_digest)
        write_record(self._get_record_path(group), record)

    def finish(self, model_description: str) -> None:
        pass

    def _check_existing_output(self, page: InputGroup) -> GroupSummary | None:
        """Return a summary if the page's file is current or edited. Raise `UserError` if it must not be replaced."""
        path, paths = self._get_path(page, self._suffix), self._list_paths(page)
        for output_path in paths:
            _require_output_file(output_path, self._options.input_paths)
        state = get_output_state(path)
        if state is OutputState.CHANGED:
            return GroupSummary(skipped=[SkippedItem(str(path), _EDITED_REASON)])
        record = read_record(self._get_record_path(page))
        signature = compute_signature(page, self._options.settings_digest)
        if record and record.signature == signature and state is OutputState.UNCHANGED and paths[-1].exists():
            return record.summary
        is_same_command = record is not None and record.identity == self._compute_identity(page)
        if state is OutputState.UNCHANGED and not (is_same_command or self._options.force):
            raise UserError(
                f"{path}: exists, and was written with another RUN, other options or another image; "
                "specify another -o, or pass --force to overwrite it"
            )
        require_replaceable(paths, self._options.force or is_same_command)
        return None

    def _compute_identity(self, page: InputGroup) -> str:
        checksum = None
        with suppress(OSError):
            checksum = compute_checksum(page.paths[-1])
        return compute_digest(self._options.command_digest, type(page.source).__name__, checksum, page.frame_index)

    def _get_path(self, page: InputGroup, suffix: str) -> Path:
        return self._options.path / f"{page.output_stem}{suffix}"

    def _list_paths(self, page: InputGroup) -> list[Path]:
        return list(filter(None, (self._get_path(page, self._suffix), self._get_extracted_image_path(page))))

    def _get_record_path(self, page: InputGroup) -> Path:
        return _get_record_path(self._options.path, page.output_stem.as_posix() + self._suffix)

    def _get_extracted_image_path(self, page: InputGroup) -> Path | None:
        """An XML file needs an image file, which the page of a PDF or of a multi-page TIFF lacks."""
        is_frame = isinstance(page.source, PageImage) and page.source.frame_index is not None
        return self._get_path(page, ".png") if is_frame and self._suffix == ".xml" else None


def list_earlier_outputs(directory: Path) -> set[Path]:
    """Return the resolved paths of the XML files and page images that earlier calls wrote to `directory`."""
    names = read_output_names(directory)
    return {
        (directory / name).resolve()
        for name in names
        if _get_record_path(directory, f"{name.rpartition('.')[0]}.xml").exists()
    }


def _get_record_path(directory: Path, output_name: str) -> Path:
    return directory / _PROGRESS_NAME / f"{compute_digest(output_name)}.json"


def _require_output_file(path: Path, input_paths: set[Path]) -> None:
    if path.resolve() in input_paths:
        raise UserError(f"{path}: is an input, which is never overwritten; specify another --output")
    if path.is_dir():
        raise UserError(f"{path}: expected a file path, found a directory; specify another --output")


def _write_bytes(path: Path, content: bytes) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
