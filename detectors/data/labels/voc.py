"""Pascal VOC: an XML file for each image, with splits from lists or from folder names."""

import re
from collections.abc import Sequence
from pathlib import Path

from lxml import etree
from lxml.etree import _Element as Element

from detectors.data.labels.annotations import (
    Annotation,
    Box,
    Corners,
    Labels,
    around_polygon,
    around_rotated,
    class_name,
    number,
    with_attributes,
)
from detectors.data.labels.finding import ImageIndex, Wanted
from detectors.data.labels.other_formats import refuse_other_format
from detectors.data.labels.pairing import group_images, pair_up, refuse_mixed_formats
from detectors.data.record import Repair, Report
from detectors.data.splits import split_of_list
from detectors.errors import UserError
from detectors.support.files import files_under

# The names under which tools write an object's outline, the simplest first.
_SHAPES = ("bndbox", "robndbox", "rotated_bndbox", "polygon", "points", "segm")


def read_voc(folder: Path, files: Sequence[Path], report: Report) -> Labels | None:
    """None if none of the XML `files` is an annotation."""
    index, trees, others = ImageIndex(folder), {}, []
    wanted = []
    for path in files:
        if (tree := _parse(path)).tag == "annotation":
            # <filename> goes stale when files are renamed, so it is only the last resort.
            wanted.append(Wanted(path, path.stem, other_name=tree.findtext("filename", "")))
            trees[path] = etree.tostring(tree)
        else:
            others.append(path)
    if not wanted:
        return None
    labels, orphans = pair_up(index, wanted, report)
    unlabelled = {image.stem for image in index.images if image not in labels}
    for path in (path for path in others if path.stem in unlabelled):
        refuse_other_format(path)
        raise UserError(f"{path}: expected <annotation>, found <{_parse(path).tag}>")
    lists = _split_lists(folder)
    if orphans and not lists:
        raise index.not_found(orphans[0])
    if lost := len(wanted) - len(labels):
        report.notes.append(f"Left out {lost} XML files that have no image of their own.")
    groups = group_images(index, labels, lists, report)
    images = dict.fromkeys(image for group in groups.values() for image in group)
    refuse_mixed_formats(images, labels)
    annotations = {
        image: _annotation(image, labels[image], etree.fromstring(trees[labels[image]]), report)
        if image in labels
        else Annotation(image)
        for image in images
    }
    names = sorted({box.name for one in annotations.values() for box in one.boxes})
    return Labels("VOC", names, {s: [annotations[i] for i in group] for s, group in groups.items()})


def _split_lists(folder: Path) -> list[Path]:
    """ImageSets/Main's if there are any: its sister folders list the images of other tasks."""
    lists = [path for path in files_under(folder, {".txt"}) if split_of_list(path)]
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
        element.tag = element.tag.rpartition("}")[2].lower()
    return tree


def _annotation(image: Path, path: Path, tree: Element, report: Report) -> Annotation:
    width, height = (
        number(tree.findtext(f"size/{side}", "").strip() or 0, f"{path}, <{side}>")
        for side in ("width", "height")
    )
    boxes = []
    for index, item in enumerate(tree.iter("object"), 1):
        where = f"{path}, object {index}"
        if item.findtext("deleted", "").strip() == "1":  # LabelMe keeps what was erased.
            report.repairs[Repair.DELETED] += 1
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
        box = Box(name, _corners(item, where, report))
        boxes.append(with_attributes(box, attributes, where, report))
    owned = len(tree.findall(".//object/bndbox"))
    report.repairs[Repair.PART] += (parts := len(tree.findall(".//part/bndbox")))
    if len(tree.findall(".//bndbox")) > owned + parts:
        raise UserError(f"{path}: a <bndbox> lies in no <object>")
    return Annotation(image, path, boxes, (width, height))


def _corners(item: Element, where: str, report: Report) -> Corners:
    shape = next((found for tag in _SHAPES if (found := item.find(tag)) is not None), item)

    def values(*tags: str) -> list[float]:
        return [number(shape.findtext(tag), f"{where}, <{tag}>") for tag in tags]

    if shape.tag in ("bndbox", "object"):
        x1, y1, x2, y2 = values("xmin", "ymin", "xmax", "ymax")
        return x1, y1, x2, y2
    if shape.find("cx") is not None:  # From roLabelImg, in radians.
        x, y, width, height, angle = values("cx", "cy", "w", "h", "angle")
        corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        return around_rotated(corners, angle, report)
    # Corners as <x1>, <x_left_top> or <pt><x>, or as <point>x,y</point>.
    xs, ys = (
        [leaf.text for leaf in shape.iter() if re.fullmatch(rf"{axis}(\d+|_\w+)?", leaf.tag)]
        for axis in "xy"
    )
    pairs = (leaf.text or "" for leaf in shape.iter() if re.fullmatch(r"point(-\d+)?", leaf.tag))
    points = [*zip(xs, ys, strict=False), *(pair.split(",") for pair in pairs)]
    if len(points) < 2 or len(xs) != len(ys) or any(len(point) != 2 for point in points):
        raise UserError(f"{where}: <{shape.tag}> must hold pairs of x and y")
    return around_polygon([number(value, where) for point in points for value in point], report)
