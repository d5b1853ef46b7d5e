"""Stored lines per CPU-second of `htrkit render`, against a Pillow loop that only draws the same text."""

import argparse
import os
import tempfile
import time
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import htrkit
from htrkit.imaging.constants import HEIGHT

PILLOW_LINE_COUNT = 4000


def get_cpu_seconds() -> float:
    return sum(os.times()[:4])  # of this process and its terminated workers


def measure_pillow_rate(dataset: htrkit.Dataset, font_paths: dict[str, Path]) -> float:
    """Draw the dataset's texts in its fonts on the paper's 1,024-pixel canvas, without variation or storage."""
    indices = np.random.default_rng(0).permutation(len(dataset))[:PILLOW_LINE_COUNT]
    load_font = cache(lambda name: ImageFont.truetype(font_paths[name], 40))
    fonts = map(load_font, dataset.read_strings("origin", indices))
    lines = list(zip(dataset.read_strings("text", indices), fonts, strict=True))
    start_time = time.process_time()
    for text, font in lines:
        ImageDraw.Draw(Image.new("L", (1024, HEIGHT), 255)).text((4, 4), text, font=font, fill=0)
    return len(lines) / (time.process_time() - start_time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lang", default="fr")
    parser.add_argument("--lines", type=int, default=50_000)
    parser.add_argument("--fonts", type=Path, action="append", help="default: the starter fonts")
    parser.add_argument("--text", type=Path, action="append", help="default: the starter text")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    font_paths = {font.path.name: font.path for font in htrkit.list_fonts(options.fonts).fonts}
    settings = {"lines": options.lines, "text": options.text, "fonts": options.fonts}

    rows = []
    for worker_count in options.workers:
        with tempfile.TemporaryDirectory() as output_directory:
            start_cpu_seconds, start_time = get_cpu_seconds(), time.monotonic()
            summary = htrkit.render(options.lang, workers=worker_count, output=output_directory, **settings)
            cpu_seconds, wall_seconds = get_cpu_seconds() - start_cpu_seconds, time.monotonic() - start_time
            rows.append((worker_count, summary.lines / cpu_seconds, summary.lines / wall_seconds))
            if len(rows) == 1:
                pillow_rate = measure_pillow_rate(htrkit.Dataset(output_directory), font_paths)

    print(f"{summary.lines:,} lines, {len(font_paths)} fonts, {summary.bytes / summary.lines:,.0f} bytes per line")
    print(f"Pillow, drawing only: {pillow_rate:,.0f} lines per CPU-second")
    first_worker_count, _, first_wall_rate = rows[0]
    for worker_count, cpu_rate, wall_rate in rows:
        print(
            f"htrkit, --workers {worker_count}: {cpu_rate:,.0f} lines per CPU-second ({cpu_rate / pillow_rate:.2f}×), "
            f"{wall_rate:,.0f} per second ({wall_rate / first_wall_rate:.2f}× --workers {first_worker_count})"
        )


if __name__ == "__main__":
    main()
