"""Provenance in ALTO and PAGE files: htrkit's own markup, other tools' metadata, and page statuses."""

import hashlib
import re
from collections.abc import Mapping

from lxml import etree

from htrkit.core.version import __version__
from htrkit.formats import alto
from htrkit.formats.xml_tree import Element, find_line_elements, get_local_name, parse_numbers

_CUSTOM_PATTERN = re.compile(r"\s*\bhtrkit\s*\{[^{}]*?\bdigest:\s*(\w+)[^{}]*\}")
_ALTO_SETTINGS_PATTERN = re.compile(r"htrkit transcribe: model \S*; lines (.*)", re.DOTALL)
_RECOGNIZER_PATTERN = re.compile(
    r"pylaia|htr_id|model_id|trhtr|trocr|kraken|tesseract|abbyy|finereader|calamari|\bpero\b|loghi|htrflow|ocropus",
    re.IGNORECASE,
)
_CHECKED_STATUSES = ("GT", "FINAL", "GROUND_TRUTH")
_STATUS_PATHS = {
    "{*}Metadata/{*}TranskribusMetadata[@status]": "status",
    "{*}Metadata/{*}MetadataItem/{*}Labels/{*}Label[@type='status']": "value",
}


def compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def read_line_digests(root: Element) -> dict[int, set[str]]:
    """Return the digests of the texts that htrkit wrote, by the line's source index."""
    elements = find_line_elements(root)
    if get_local_name(root) != alto.ROOT_TAG:
        matches = (_CUSTOM_PATTERN.search(element.get("custom", "")) for element in elements)
        return {index: {match[1]} for index, match in enumerate(matches) if match}
    digests_by_key: dict[str, set[str]] = {}
    for settings in root.iterfind("{*}Description//{*}processingStepSettings"):
        if match := _ALTO_SETTINGS_PATTERN.fullmatch((settings.text or "").strip()):
            for key, _, digest in (pair.rpartition(":") for pair in match[1].split()):
                digests_by_key.setdefault(key, set()).add(digest)
    keys = (_get_alto_key(element, index) for index, element in enumerate(elements))
    return {index: digests_by_key[key] for index, key in enumerate(keys) if key in digests_by_key}


def write_line_digests(root: Element, digests: Mapping[Element, str], model_name: str) -> None:
    """Store the model's name, htrkit's version, and the digest of the text of each TextLine in `digests`."""
    model_name = re.sub(r"[^\w.+-]+", "_", model_name)
    if get_local_name(root) != alto.ROOT_TAG:
        for element, digest in digests.items():
            entry = f"htrkit {{model:{model_name}; version:{__version__}; digest:{digest};}}"
            element.set("custom", f"{_CUSTOM_PATTERN.sub('', element.get('custom', ''))} {entry}".strip())
        return

    def append(parent: Element, tag: str, **attributes: str) -> Element:
        return etree.SubElement(parent, root.tag.removesuffix(alto.ROOT_TAG) + tag, attributes)

    if (description := root.find("{*}Description")) is None:
        root.insert(0, description := append(root, "Description"))
        append(description, "MeasurementUnit").text = "pixel"
    used_ids = {element.get("ID") for element in description}
    step_id = next(name for index in range(len(used_ids) + 1) if (name := f"htrkit_{index + 1}") not in used_ids)
    if "ns-v4" in root.tag:
        step = append(description, "Processing", ID=step_id)
    else:
        step = append(append(description, "OCRProcessing", ID=step_id), "ocrProcessingStep")
    pairs = (
        f"{_get_alto_key(element, index)}:{digests[element]}"
        for index, element in enumerate(find_line_elements(root))
        if element in digests
    )
    append(step, "processingStepSettings").text = f"htrkit transcribe: model {model_name}; lines {' '.join(pairs)}"
    software = append(step, "processingSoftware")
    append(software, "softwareName").text = "htrkit"
    append(software, "softwareVersion").text = __version__


def _get_alto_key(element: Element, source_index: int) -> str:
    return "".join(element.get(alto.ID_ATTRIBUTE, "").split()) or f"#{source_index}"


def find_recognizer(root: Element) -> str:
    """Return the metadata that names another tool's text recognizer, or ""."""
    paths = ("{*}Metadata/{*}Creator", "{*}Description//{*}softwareName")
    names = [element.text or "" for path in paths for element in root.iterfind(path)]
    names += [
        item.get("value", "")
        for item in root.iterfind("{*}Metadata/{*}MetadataItem")
        if "recognition" in item.get("name", "")
    ]
    return " ".join(" ".join(filter(_RECOGNIZER_PATTERN.search, names)).split())


def has_confidence(line: Element) -> bool:
    """Return whether the line's text has a confidence below 1, which only a model assigns."""
    values = [word.get("WC") for word in line.iterfind("{*}String")]
    if not any(reading.get("index") == "0" and not reading.get("conf") for reading in line.iterfind("{*}TextEquiv")):
        values += [reading.get("conf") for reading in line.iter("{*}TextEquiv")]
    return any(value < 1 for value in parse_numbers(*values))


def has_checked_status(root: Element) -> bool:
    return bool(_find_checked_statuses(root))


def reset_checked_status(root: Element) -> None:
    """Set a checked page's status to "in progress", because nobody has checked the predictions that are added."""
    for element, attribute in _find_checked_statuses(root):
        element.set(attribute, "IN_PROGRESS")


def _find_checked_statuses(root: Element) -> list[tuple[Element, str]]:
    return [
        (element, attribute)
        for path, attribute in _STATUS_PATHS.items()
        for element in root.iterfind(path)
        if element.get(attribute, "").upper() in _CHECKED_STATUSES
    ]
