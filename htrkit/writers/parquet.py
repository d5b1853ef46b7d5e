"""Write lines as a Parquet file that Hugging Face `datasets` loads with a decoded image column."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

STRING_COLUMNS = ("text", "id", "page", "language")


def write_parquet(path: Path, chunks: Iterable[Mapping[str, object]]) -> None:
    """Write one row group per chunk. A chunk has `STRING_COLUMNS`, and `image` as mappings of `bytes` and `path`."""
    import pyarrow
    import pyarrow.parquet

    features = {"image": {"_type": "Image"}} | {name: {"dtype": "string", "_type": "Value"} for name in STRING_COLUMNS}
    image_type = pyarrow.struct([("bytes", pyarrow.binary()), ("path", pyarrow.string())])
    schema = pyarrow.schema(
        [("image", image_type), *((name, pyarrow.string()) for name in STRING_COLUMNS)],
        {"huggingface": json.dumps({"info": {"features": features}})},
    )
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for chunk in chunks:
            writer.write_table(pyarrow.table(chunk, schema=schema))
