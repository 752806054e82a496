"""Pascal VOC: an XML file for each image, with splits from lists or from folder names."""

import re
from collections.abc import Sequence
from pathlib import Path

from lxml import etree
from lxml.etree import _Element as Element

from detectors.data.labels.annotations import Annotation, Box, Corners, Labels, centred, distinct
from detectors.data.labels.finding import ImageIndex, Wanted
from detectors.data.labels.pairing import Pairing
from detectors.data.labels.text import class_name, number, refuse_other_format
from detectors.data.record import Kind, Repair, Report
from detectors.data.splits import split_of_list
from detectors.errors import UserError

# The names under which tools write an object's outline, the simplest first.
_SHAPES = ("bndbox", "robndbox", "rotated_bndbox", "polygon", "points", "segm")


def read_voc(
    folder: Path, files: Sequence[Path], texts: Sequence[Path], report: Report
) -> Labels | None:
    """None if none of the XML `files` is an annotation."""
    wanted, trees = [], {}
    for path in files:
        if (tree := _parse(path)).tag == "annotation":
            # <filename> goes stale when files are renamed, so it is only the last resort.
            wanted.append(Wanted(path, path.stem, other_name=tree.findtext("filename", "")))
            trees[path] = etree.tostring(tree)  # Far smaller than the tree.
    if not wanted:
        return None
    pairing = Pairing(ImageIndex(folder), wanted, report)
    unlabelled = {image.stem for image in pairing.index.images if image not in pairing.labels}
    for path in (path for path in files if path not in trees and path.stem in unlabelled):
        refuse_other_format(path)
        raise UserError(f"{path}: expected <annotation>, found <{_parse(path).tag}>")
    groups = pairing.by_lists_or_folders(_split_lists(texts))
    for one in distinct(groups):
        if one.source:
            _fill(one, etree.fromstring(trees[one.source]))
    return Labels(
        "VOC", sorted({box.name for one in distinct(groups) for box in one.boxes}), groups
    )


def _split_lists(texts: Sequence[Path]) -> list[Path]:
    """ImageSets/Main's if there are any: its sister folders list the images of other tasks."""
    lists = [path for path in texts if split_of_list(path)]
    lists = [path for path in lists if path.parent.name not in ("Segmentation", "Layout", "Action")]
    return [path for path in lists if path.parent.name.lower() in ("main", "imagesets")] or lists


def _parse(path: Path) -> Element:
    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
    try:
        tree = etree.fromstring(path.read_bytes().lstrip(), parser)
    except etree.XMLSyntaxError as error:
        raise UserError(f"{path}: broken XML: {error.msg}") from None
    for element in tree.iter():
        if not isinstance(element.tag, str):
            raise UserError(f"{path}: Entities are not expanded; write out {element.text}")
        tag = element.tag.rpartition("}")[2]
        element.tag = tag.lower()
        if tag != tag.lower():
            element.set("capitals", "")
    return tree


def _fill(one: Annotation, tree: Element) -> None:
    width, height = (
        number(tree.findtext(f"size/{side}", "").strip() or 0, f"{one.source}, <{side}>")
        for side in ("width", "height")
    )
    one.declared_size = width, height
    for index, item in enumerate(tree.iter("object"), 1):
        where = f"{one.source}, object {index}"
        if item.findtext("deleted", "").strip() == "1":  # LabelMe keeps what was erased.
            one.repairs.append(Repair.DELETED)
            continue
        if len(item.findall("bndbox")) > 1:
            raise UserError(f"{where}: has several <bndbox>; give each an <object> of its own")
        name = class_name(item.findtext("name") or item.findtext("possibleresult/name"), where)
        attributes = {child.tag: child.text for child in (*item.iterfind("bndbox/*"), *item)}
        attributes |= re.findall(r"(\w+)=([^,]*)", item.findtext("attributes", "").lower())
        for attribute in item.iterfind("attributes/attribute"):
            attributes[attribute.findtext("name", "").lower()] = attribute.findtext("value")
        if item.find("bndbox") is None:
            attributes.pop("angle", None)  # The outline has it already.
        if item.getparent() is not tree or "capitals" in item.attrib:
            one.repairs.append(Repair.WRAPPED)
        mark = item.find("difficult")
        hard = mark is not None and not mark.attrib and (mark.text or "").strip() == "1"
        kind = Kind.DIFFICULT if hard else Kind.ORDINARY
        one.add(Box(name, _corners(one, item, where), kind), attributes, where)
    owners = [box.getparent().tag for box in tree.iter("bndbox")]
    if {*owners} - {"object", "part"}:
        raise UserError(f"{one.source}: a <bndbox> lies in no <object>")
    one.repairs += [Repair.PART] * owners.count("part")


def _corners(one: Annotation, item: Element, where: str) -> Corners:
    shape = next((found for tag in _SHAPES if (found := item.find(tag)) is not None), item)

    def value(tag: str) -> float:
        return number(shape.findtext(tag), f"{where}, <{tag}>")

    if shape.tag in ("bndbox", "object"):
        return value("xmin"), value("ymin"), value("xmax"), value("ymax")
    if shape.find("cx") is not None:  # From roLabelImg, in radians.
        return one.around_rotated(centred(*map(value, ("cx", "cy", "w", "h"))), value("angle"))

    def texts(tags: str) -> list[str]:
        return [leaf.text or "" for leaf in shape.iter() if re.fullmatch(tags, leaf.tag)]

    # Corners as <x1>, <x_left_top> or <pt><x>, or as <point>x,y</point>.
    xs, ys = texts(r"x(\d+|_\w+)?"), texts(r"y(\d+|_\w+)?")
    points = [*zip(xs, ys, strict=False), *(pair.split(",") for pair in texts(r"point(-\d+)?"))]
    if len(points) < 2 or len(xs) != len(ys) or any(len(point) != 2 for point in points):
        raise UserError(f"{where}: <{shape.tag}> must hold pairs of x and y")
    return one.around_polygon([number(text, where) for point in points for text in point])
