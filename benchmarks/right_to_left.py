"""Train a CRNN on rendered Hebrew or Arabic lines, and score it on font families that it was not trained on.

python -m benchmarks.right_to_left he --fonts DIRECTORY --held-out "David CLM" --output DIRECTORY
"""

import argparse
import re
import time
from pathlib import Path
from random import Random

import wordfreq
from rapidfuzz.distance import Levenshtein

import htrkit
from htrkit.core.bidi import has_right_to_left
from htrkit.core.filesystem import write_text

_LINE_LENGTH = 20  # characters
_ARABIC_INDIC_DIGITS = str.maketrans("0123456789", "".join(map(chr, range(0x660, 0x66A))))


def generate_text(language: str, random: Random) -> str:
    """Return paragraphs of frequent words. A tenth of the tokens are numbers, and some have punctuation."""
    words = [word for word in wordfreq.top_n_list(language, 20_000) if all(map(has_right_to_left, word))]

    def generate_token() -> str:
        token = random.choice(words)
        if random.random() < 0.1:
            token = str(random.randrange(10 ** random.randint(1, 4)))
            if language == "ar" and random.random() < 0.5:
                token = token.translate(_ARABIC_INDIC_DIGITS)
        return random.choices(["{}", "{}.", "({})"], [90, 7, 3])[0].format(token)

    return "\n\n".join(" ".join(generate_token() for _ in range(40)) for _ in range(2000))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("language", choices=["he", "ar"])
    parser.add_argument("--fonts", type=Path, action="append", required=True)
    parser.add_argument("--held-out", action="append", required=True, help="a font family to test on")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args()
    text_path = options.output / f"{options.language}.txt"
    write_text(text_path, generate_text(options.language, Random(0)))

    def render_lines(families: list[str], line_count: int, name: str) -> Path:
        return htrkit.render(
            options.language,
            lines=line_count,
            characters=_LINE_LENGTH,
            text=text_path,
            fonts=options.fonts,
            family=families,
            workers=1,
            output=options.output / name,
        ).path

    families = sorted({font.family for font in htrkit.list_fonts(options.fonts).fonts} - set(options.held_out))
    training_path = render_lines(families, 8000, "train")
    start_time = time.process_time()
    run = htrkit.finetune("crnn", training_path, steps=options.steps, output=options.output / "run")
    print(f"Trained on {len(families)} families in {time.process_time() - start_time:.0f} CPU-seconds")
    model = htrkit.load(run.path)
    for family in options.held_out:
        dataset = htrkit.Dataset(render_lines([family], 3000, family))
        indices = dataset.get_split_indices("test")
        predictions = [prediction.text for prediction in model.read_dataset(dataset, indices)]
        pairs = list(zip(dataset.read_strings("text", indices), predictions, strict=True))
        for name, subset in (("all", pairs), ("with digits", [pair for pair in pairs if re.search(r"\d", pair[0])])):
            cer = 100 * sum(Levenshtein.distance(*pair) for pair in subset) / sum(len(text) for text, _ in subset)
            print(f"{family}, {name}: CER {cer:.1f} on {len(subset)} lines")


if __name__ == "__main__":
    main()
