"""Build a new ALTO 4 or PAGE 2019 document from a `Page`. Document order is reading order."""

from datetime import UTC, datetime

from lxml import etree

from htrkit.core.version import __version__
from htrkit.document.geometry import Points
from htrkit.document.page import Page
from htrkit.document.region_types import PAGE_REGION_TYPES
from htrkit.formats.xml_tree import Element
from htrkit.writers.xml_editing import append_child, compute_box_attributes, format_points, replace_invalid_characters

_ALTO_NAMESPACE = "http://www.loc.gov/standards/alto/ns-v4#"
_ALTO_SCHEMA = "http://www.loc.gov/standards/alto/v4/alto-4-2.xsd"
_PAGE_NAMESPACE = "http://schema.primaresearch.org/PAGE/gts/pagecontent/2019-07-15"
_XSI_NAMESPACE = "http://www.w3.org/2001/XMLSchema-instance"


def build_document(page: Page, format_name: str, image_name: str, comment: str = "") -> Element:
    """Return the root element. `format_name` is "alto" or "page", and `comment` is stored in the metadata."""
    if page.size is None:
        raise ValueError(f"page {page.name}: size is required")
    build = {"alto": _build_alto, "page": _build_page_xml}[format_name]
    width, height = (str(round(side)) for side in page.size)
    root = build(page, width, height, replace_invalid_characters(image_name), comment)
    etree.indent(root, " ")
    return root


def _build_alto(page: Page, width: str, height: str, image_name: str, comment: str) -> Element:
    root = _create_root("alto", _ALTO_NAMESPACE, _ALTO_SCHEMA)
    description = _append(root, "Description")
    _append(description, "MeasurementUnit", "pixel")
    _append(_append(description, "sourceImageInformation"), "fileName", image_name)
    processing = _append(description, "Processing", ID="processing")
    _append(processing, "processingStepSettings", comment)
    software = _append(processing, "processingSoftware")
    _append(software, "softwareName", "htrkit")
    _append(software, "softwareVersion", __version__)
    region_types = dict.fromkeys(region.type for region in page.regions if region.type)
    tag_ids = {region_type: f"type{number}" for number, region_type in enumerate(region_types, 1)}
    if tag_ids:
        tags = _append(root, "Tags")
        for region_type, tag_id in tag_ids.items():
            _append(tags, "OtherTag", ID=tag_id, LABEL=region_type, DESCRIPTION=f"block type {region_type}")
    page_element = _append(_append(root, "Layout"), "Page", ID="page", PHYSICAL_IMG_NR="1", WIDTH=width, HEIGHT=height)
    print_space = _append(page_element, "PrintSpace", HPOS="0", VPOS="0", WIDTH=width, HEIGHT=height)
    for number, region in enumerate(page.regions, 1):
        block = _append_alto_shape(print_space, "TextBlock", f"r{number}", region.polygon)
        if region.type:
            block.set("TAGREFS", tag_ids[region.type])
        for line in region.lines:
            element = _append_alto_shape(block, "TextLine", line.id, line.polygon)
            if len(line.baseline) > 1:
                element.set("BASELINE", format_points(line.baseline, " "))
            _append(element, "String", "", CONTENT="", **compute_box_attributes(line.polygon))  # the schema needs one
    return root


def _append_alto_shape(parent: Element, tag: str, element_id: str, polygon: Points) -> Element:
    element = _append(parent, tag, None, ID=element_id, **compute_box_attributes(polygon))
    _append(_append(element, "Shape"), "Polygon", POINTS=format_points(polygon, " "))
    return element


def _build_page_xml(page: Page, width: str, height: str, image_name: str, comment: str) -> Element:
    root = _create_root("PcGts", _PAGE_NAMESPACE, f"{_PAGE_NAMESPACE}/pagecontent.xsd")
    metadata, timestamp = _append(root, "Metadata"), datetime.now(UTC).isoformat(timespec="seconds")
    _append(metadata, "Creator", f"htrkit {__version__}")
    _append(metadata, "Created", timestamp)
    _append(metadata, "LastChange", timestamp)
    _append(metadata, "Comments", comment)
    page_element = _append(root, "Page", imageFilename=image_name, imageWidth=width, imageHeight=height)
    if page.orientation:
        page_element.set("orientation", str(180 - (180 - page.orientation) % 360))  # the schema's range is (-180, 180]
    if page.regions:  # the schema does not allow an empty group
        group = _append(_append(page_element, "ReadingOrder"), "OrderedGroup", id="order")
    for region_index, region in enumerate(page.regions):
        region_id = f"r{region_index + 1}"
        _append(group, "RegionRefIndexed", index=str(region_index), regionRef=region_id)
        structure = f" structure {{type:{region.type};}}" if region.type else ""
        custom = f"readingOrder {{index:{region_index};}}{structure}"
        region_element = _append(page_element, "TextRegion", id=region_id, custom=custom)
        if region.type in PAGE_REGION_TYPES:
            region_element.set("type", PAGE_REGION_TYPES[region.type])
        _append(region_element, "Coords", points=format_points(region.polygon, ","))
        for line_index, line in enumerate(region.lines):
            element = _append(region_element, "TextLine", id=line.id, custom=f"readingOrder {{index:{line_index};}}")
            _append(element, "Coords", points=format_points(line.polygon, ","))
            if len(line.baseline) > 1:
                _append(element, "Baseline", points=format_points(line.baseline, ","))
    return root


def _create_root(tag: str, namespace: str, schema_url: str) -> Element:
    attributes = {f"{{{_XSI_NAMESPACE}}}schemaLocation": f"{namespace} {schema_url}"}
    return etree.Element(f"{{{namespace}}}{tag}", attributes, nsmap={None: namespace, "xsi": _XSI_NAMESPACE})


def _append(parent: Element, tag: str, text: str | None = None, **attributes: str) -> Element:
    element = append_child(parent, tag)
    element.text = text or None
    element.attrib.update(attributes)
    return element
