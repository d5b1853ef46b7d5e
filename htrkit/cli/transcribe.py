import sys
from pathlib import Path
from typing import Annotated

import typer

import htrkit
from htrkit.cli import training_options as options
from htrkit.cli.output import ForceOption, JsonOption, describe_skipped, print_result
from htrkit.core.console import log_message
from htrkit.core.formatting import format_count


def transcribe(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="[RUN] SOURCE...",
            help="RUN is a run or a weights file [default: builtin]. A SOURCE is a scan, a PDF, an ALTO or PAGE file, "
            "a line image, a directory or zip of them, or a dataset.",
        ),
    ],
    format: Annotated[
        str | None,
        typer.Option(
            help="tsv (id, text, confidence), txt, alto, page, pdf (searchable) or html (for proofreading). "
            "[default: tsv, or pdf or html by the suffix of --output]"
        ),
    ] = None,
    images: Annotated[Path | None, typer.Option(help="Page image directory. [default: near the XML]")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Also replace people's transcriptions.")] = False,
    words: Annotated[bool, typer.Option("--words", help="Write words with boxes and confidences in the XML.")] = False,
    region: Annotated[
        list[str] | None, typer.Option(metavar="TYPE", help="Read only regions of this type, such as MainZone.")
    ] = None,
    headings: Annotated[
        bool | None, typer.Option(help="Write page names and region breaks in txt. [default: for scans and PDFs]")
    ] = None,
    detector: Annotated[Path | None, typer.Option(help="A run of train-detector. [default: built in]")] = None,
    device: options.Device = "auto",
    precision: options.Precision = "fp32",
    kernels: options.Kernels = "auto",
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            help="A file, or DIRECTORY/ for a file per page. [default: stdout, transcribed/, transcribed.pdf or .html]",
        ),
    ] = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Turn scans, PDFs, segmented pages or line images into text. The inputs are never modified."""
    from htrkit.commands.transcribe import split_arguments
    from htrkit.inference.reliability import describe_reliability

    result = htrkit.transcribe(
        *split_arguments(paths),
        format=format,
        images=images,
        overwrite=overwrite,
        words=words,
        regions=region,
        headings=headings,
        detector=detector,
        device=device,
        precision=precision,
        kernels=kernels,
        output=output,
        stream=None if as_json else sys.stdout,
        force=force,
    )
    preserved_note = f"; preserved the existing text of {result.kept:,}" if result.kept else ""
    log_message(f"Recognized {format_count(result.lines, 'line')}{preserved_note}")
    for message in filter(
        None, (*describe_skipped(result.skipped), describe_reliability(result.confidence, result.expected_cer))
    ):
        log_message(message)
    if as_json or result.path:
        print_result(result, as_json, [f"Wrote {result.path}"])
