"""The `htrkit` program. Each module here parses one command, calls its function and prints the result."""

import errno
import io
import sys
from typing import Annotated, NoReturn

import typer

import htrkit
from htrkit.cli import (
    doctor,
    evaluate,
    export,
    finetune,
    fonts,
    import_lines,
    inspect,
    pca,
    pretrain,
    probe,
    render,
    report,
    segment,
    study,
    suggest,
    train,
    train_detector,
    transcribe,
    vlm,
)
from htrkit.core.console import escape_control_characters
from htrkit.core.errors import AbortedError, UserError
from htrkit.runtime.allocator import configure_allocator

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("train")(train.train)
app.command("render")(render.render)
app.command("import")(import_lines.import_lines)
app.command("export")(export.export)
app.command("inspect")(inspect.inspect)
app.add_typer(fonts.app, name="fonts")
app.command("pretrain")(pretrain.pretrain)
app.command("probe")(probe.probe)
app.command("pca")(pca.pca)
app.command("finetune")(finetune.finetune)
app.add_typer(vlm.app, name="vlm")
app.command("segment")(segment.segment)
app.command("train-detector")(train_detector.train_detector)
app.command("transcribe")(transcribe.transcribe)
app.command("evaluate")(evaluate.evaluate)
app.command("suggest")(suggest.suggest)
app.command("study")(study.study)
app.command("report")(report.report)
app.command("doctor")(doctor.doctor)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"htrkit {htrkit.__version__}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Pretrain handwriting encoders, measure what they learned, and transcribe with them.

    With your own data: htrkit train DIRECTORY, then htrkit transcribe.

    Without data: htrkit render --lang fr && htrkit pretrain mae && htrkit report
    """


def _exit_with_error(message: str, exit_code: int) -> NoReturn:
    print(f"htrkit: {escape_control_characters(message)}", file=sys.stderr)
    sys.exit(exit_code)


def main() -> None:
    """Run the CLI. The exit status is 2 for invalid input, and 1 for an aborted operation."""
    configure_allocator()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # on Windows, a pipe would get cp1252
    try:
        app(prog_name="htrkit")
    except UserError as error:
        _exit_with_error(str(error), 2)
    except AbortedError as error:
        _exit_with_error(str(error), 1)
    except (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        _exit_with_error(f"{error.filename}: {error.strerror}; check the path", 2)
    except OSError as error:
        if error.errno == errno.EFBIG:
            _exit_with_error("a file is too large for `ulimit -f` or the file system; raise the limit and rerun", 1)
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        _exit_with_error("the disk is full; saved files are intact, so free disk space and rerun the command", 1)
