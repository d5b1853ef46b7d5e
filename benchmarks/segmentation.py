"""Line F1, pages per CPU-second and page-level CER, against kraken: python -m benchmarks.segmentation --help"""

import argparse
import json
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import htrkit
from benchmarks.recognition import measure_command
from htrkit.core.errors import InvalidInputError
from htrkit.document.cropping import crop_line
from htrkit.document.geometry import LineGeometry
from htrkit.evaluation.error_rates import count_character_errors
from htrkit.formats import page_xml
from htrkit.formats.xml_tree import find_line_elements, parse_xml
from htrkit.readers.annotated_pages import find_annotated_pages, read_annotated_image
from htrkit.readers.records import ScanResult

TIMING_FILE = "timing.json"


def run_htrkit(image_directory, output_directory, options):
    model = ["--model", options.model] if options.model else []
    arguments = "segment", image_directory, *model, "--format=page", "--device=cpu", "--workers=1"
    return measure_command(sys.executable, "-m", "htrkit", *arguments, "-o", output_directory)[2]


def run_kraken(image_directory, output_directory, options):
    if (output_directory / TIMING_FILE).exists():
        return json.loads((output_directory / TIMING_FILE).read_text())["cpu_seconds"]
    file_arguments = []
    for image_path in sorted(path for path in image_directory.rglob("*") if path.is_file()):
        xml_path = output_directory / image_path.relative_to(image_directory).with_suffix(".xml")
        xml_path.parent.mkdir(parents=True, exist_ok=True)
        file_arguments += ["-i", image_path, xml_path]
    program = Path(options.kraken).with_name("kraken")
    cpu_seconds = measure_command(program, "-d", "cpu", "--threads", "1", "-x", *file_arguments, "segment", "-bl")[2]
    (output_directory / TIMING_FILE).write_text(json.dumps({"cpu_seconds": cpu_seconds}))
    return cpu_seconds


def read_page_text(recognizer, image, xml_path):
    """Recognize the lines of a PAGE file in document order, and join them with newlines."""
    root, crops = parse_xml(xml_path), []
    page_size = page_xml.get_page_size(root.find(".//{*}Page"))
    for line in find_line_elements(root):
        geometry = LineGeometry(page_xml.get_polygon(line), page_xml.get_baseline(line), page_size)
        with suppress(InvalidInputError):
            crops.append(crop_line(image, geometry))
    return "\n".join(filter(None, recognizer.transcribe(crops)))


def measure_page_cer(recognizer, references, xml_paths):
    expected = ["\n".join(line.text for line in reference.page.lines if line.text) for reference in references]
    texts = [
        read_page_text(recognizer, read_annotated_image(reference)[0], xml_path)
        for reference, xml_path in zip(references, xml_paths, strict=True)
    ]
    return count_character_errors(expected, texts).rate


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.segmentation", description=__doc__)
    parser.add_argument("--pages", type=Path, help="a directory of PAGE files with their images, and a splits.tsv")
    parser.add_argument("--split", default="test")
    parser.add_argument("--model", metavar="RUN", help="a detector; by default, the built-in one")
    parser.add_argument("--recognizer", metavar="RUN", help="also measure the page-level CER with this recognizer")
    parser.add_argument("--kraken", metavar="PYTHON", help="the python of an environment that has kraken 7")
    parser.add_argument("--kraken-output", type=Path, help="stores kraken's files and time, or reuses stored ones")
    options = parser.parse_args()
    if not options.pages:
        print("segmentation: not measured; pass --pages")
        return
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    pages_directory = options.pages.resolve()
    references = [
        page for page in find_annotated_pages([pages_directory], None, ScanResult()) if page.split == options.split
    ]
    image_names = [reference.page.image_path.relative_to(pages_directory) for reference in references]
    recognizer = htrkit.load(options.recognizer) if options.recognizer else None
    if recognizer:
        cer = measure_page_cer(recognizer, references, [reference.page.source_path for reference in references])
        print(f"reference segmentation: page CER {cer:.2f}", flush=True)
    with tempfile.TemporaryDirectory() as temporary_name:
        image_directory = Path(temporary_name, "images")
        for name in image_names:
            (image_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (image_directory / name).symlink_to(pages_directory / name)
        implementations = {"htrkit": (run_htrkit, Path(temporary_name, "htrkit"))}
        if options.kraken:
            implementations["kraken"] = run_kraken, options.kraken_output or Path(temporary_name, "kraken")
        else:
            print("kraken: not measured; install it in a separate environment, and pass --kraken")
        for name, (run, output_directory) in implementations.items():
            cpu_seconds = run(image_directory, output_directory, options) / len(references)
            score = htrkit.evaluate_segmentation(output_directory, pages_directory, split=options.split).results[0]
            report = (
                f"{name}: F1 {score.f1:.2f} (precision {score.precision:.2f}, recall {score.recall:.2f}, "
                f"{score.error_count} errors) on {score.pages} pages and {score.reference_lines:,} lines; "
                f"{cpu_seconds:.2f} CPU-seconds a page, start-up included"
            )
            if recognizer:
                # `segment` mirrors the subdirectories only if image names collide.
                xml_paths = [output_directory / image_name.with_suffix(".xml") for image_name in image_names]
                xml_paths = [path if path.exists() else output_directory / path.name for path in xml_paths]
                report += f"; page CER {measure_page_cer(recognizer, references, xml_paths):.2f}"
            print(report, flush=True)


if __name__ == "__main__":
    main()
