"""The table of the real datasets behind a report: the paper's Table 3."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from htrkit.data.line import SPLITS
from htrkit.reporting.line_samples import open_input_datasets
from htrkit.reporting.records import PcaRecord, PretrainingRecord, ScoreRecord
from htrkit.reporting.table import MISSING_VALUE, Table

_LANGUAGE_SAMPLE_SIZE = 200


def build_dataset_table(
    pretrainings: Sequence[PretrainingRecord], scores: Sequence[ScoreRecord], analyses: Sequence[PcaRecord]
) -> Table:
    run_directories = {
        "pretraining": [record.result.path for record in pretrainings],
        "evaluation": [*(record.run for record in scores), *(record.result.path for record in analyses)],
    }
    rows: dict[str, list[str]] = {}
    for use, directories in run_directories.items():
        for dataset in open_input_datasets(directories, synthetic=False):
            if row := rows.get(dataset.fingerprint):
                row[-1] = use if row[-1] == use else "both"
                continue
            indices = np.arange(0, len(dataset), -(-len(dataset) // _LANGUAGE_SAMPLE_SIZE))
            languages = Counter(filter(None, dataset.read_strings("language", indices)))
            language_text = ", ".join(language for language, _ in languages.most_common()) or MISSING_VALUE
            line_counts = [len(dataset.get_split_indices(split)) for split in SPLITS]
            counts = (f"{count:,}" for count in (*line_counts, dataset.has_text.sum()))
            rows[dataset.fingerprint] = [dataset.name, language_text, *counts, use]
    note = "Lines by split. These splits may differ from the paper's, so its figures are not directly comparable."
    return Table("Datasets", ["dataset", "language", *SPLITS, "labelled", "used for"], list(rows.values()), [note])
