"""The training lines of the built-in recognizer: one transcription convention, and a sampling weight per collection."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from htrkit.core.array_types import Indices
from htrkit.data.dataset import Dataset
from htrkit.data.sampling import DatasetSubset
from htrkit.text.charset import ASCII_94, build_charset
from htrkit.text.normalization import normalize_text

_REPLACEMENTS = str.maketrans(
    {"ſ": "s", "ẜ": "s"} | dict.fromkeys("’‘ʼ", "'") | dict.fromkeys("¬‐‑–—", "-") | dict.fromkeys("“”„", '"')
)
_FINAL_DOUBLE_HYPHEN = re.compile(r"(?<=\w)=$")
_EDITORIAL_MARKUP = re.compile(r"[\^\[\]<>{}⟦⟧‗_\ue000-\uf8ff]")
_REQUIRED_SYMBOLS = ASCII_94 + "àâæçéèêëîïôœùûüÿÀÇÉÈäößÄÖÜáíñóúÁÑ¿¡ìò«»°§£"
_MIN_SYMBOL_COUNT = 8
_MIN_PIXELS_PER_CHARACTER, _MAX_PIXELS_PER_CHARACTER = 6, 90  # outside this range, the crop or the text is wrong
_RENDERED_FRACTION = 0.25
_PAGE_LINE_WEIGHT = 0.6  # lines cut from pages have a lower resolution, and some duplicate those in lines/
_SATURATION_LINE_COUNT = 1200  # the weight of a larger collection grows as the fourth root of its size


@dataclass(frozen=True)
class Source:
    name: str  # of the collection
    subset: DatasetSubset
    texts: list[str]  # one per line of `subset`


def reconcile_text(text: str) -> str:
    """Map long s, apostrophes, quotation marks and hyphens to ASCII. Abbreviations stay unexpanded."""
    return normalize_text(_FINAL_DOUBLE_HYPHEN.sub("-", text.translate(_REPLACEMENTS)))


def load_sources(data_directory: Path, excluded_names: Collection[str]) -> tuple[list[Source], str]:
    """Return the training lines of the datasets in lines/, pages/ and rendered/, and their charset.

    A line cut from a page is dropped if its text is in a validation or test split of lines/.
    """
    sources, held_out_texts = [], set()
    for kind in ("lines", "pages", "rendered"):
        for path in sorted((data_directory / kind).glob("[!.]*")):
            if path.name in excluded_names:
                continue
            dataset = Dataset(path)
            indices = np.arange(len(dataset))
            texts = list(map(reconcile_text, dataset.read_strings("text", indices)))
            if kind == "lines":
                indices = dataset.get_split_indices("train")
                held_out_texts.update(texts[index] for index in np.setdiff1d(np.arange(len(dataset)), indices))
            elif kind == "pages":
                indices = indices[[text not in held_out_texts for text in texts]]
            sources.append(Source(path.name, DatasetSubset(dataset, indices), [texts[index] for index in indices]))
    counts = Counter(
        "".join(text for source in sources if not source.subset.dataset.synthetic for text in source.texts)
    )
    charset = build_charset([_REQUIRED_SYMBOLS, *(symbol for symbol in counts if counts[symbol] >= _MIN_SYMBOL_COUNT)])
    charset = _EDITORIAL_MARKUP.sub("", charset)
    return [_select_usable_lines(source, set(charset)) for source in sources], charset


def _select_usable_lines(source: Source, symbols: set[str]) -> Source:
    dataset, indices = source.subset.dataset, source.subset.indices
    positions: Indices = np.flatnonzero(
        [
            symbols.issuperset(text)
            and _MIN_PIXELS_PER_CHARACTER * len(text) < width < _MAX_PIXELS_PER_CHARACTER * len(text)
            for text, width in zip(source.texts, dataset.widths[indices].tolist(), strict=True)
        ]
    )
    return Source(source.name, DatasetSubset(dataset, indices[positions]), [source.texts[index] for index in positions])


def compute_probabilities(sources: Sequence[Source], multipliers: dict[str, float]) -> np.ndarray:
    """Return the probability of sampling from each source. `multipliers` scales it by collection name."""
    sizes = np.array([len(source.texts) for source in sources], float)
    is_rendered = np.array([source.subset.dataset.synthetic for source in sources])
    weights = np.minimum(sizes, _SATURATION_LINE_COUNT * (sizes / _SATURATION_LINE_COUNT) ** 0.25)
    weights *= [_PAGE_LINE_WEIGHT if source.subset.dataset.path.parent.name == "pages" else 1 for source in sources]
    weights *= [multipliers.get(source.name, 1) for source in sources]
    weights *= ~is_rendered * (1 - _RENDERED_FRACTION) / weights[~is_rendered].sum()
    weights += is_rendered * sizes * _RENDERED_FRACTION / max(1, sizes[is_rendered].sum())
    return weights / weights.sum()
