"""Pascal VOC: an XML file for each image, with splits from ImageSets or from folder names."""

from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath
from xml.etree.ElementTree import Element

from defusedxml import ElementTree

from detectors.data.annotations import (
    Annotation,
    Box,
    assemble,
    class_name,
    clean_name,
    number,
    read_lines,
)
from detectors.data.images import IMAGE_SUFFIXES
from detectors.data.record import Dataset, Kind, split_called
from detectors.errors import UserError
from detectors.support.files import files_under

# An image and its XML have the same path, once these folders are left out of it.
_CONTAINERS = {"jpegimages", "pngimages", "images", "imgs", "img"}
_CONTAINERS |= {"annotations", "annotation", "annots", "labels", "xmls", "xml"}
_MASKS = {"segmentationclass", "segmentationobject"}
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def annotation_files(folder: Path) -> list[Path]:
    # GIS programs leave .aux.xml beside the rasters that they open.
    return [path for path in files_under(folder, {".xml"}) if not path.name.endswith(".aux.xml")]


def read_voc(folder: Path) -> Dataset:
    lists = [path for path in files_under(folder, {".txt"}) if _is_split_list(path)]
    roots = sorted({_root_of(path) for path in lists}) or [folder]
    splits: dict[str, list[Annotation]] = {}
    left_out = 0
    for root in roots:
        annotations = _pair_up(root)
        own_lists = [path for path in lists if _root_of(path) == root]
        chosen = _listed(own_lists, annotations) if lists else _by_folder(annotations)
        left_out += len(annotations.keys() - {key for keys in chosen.values() for key in keys})
        for split, keys in chosen.items():
            splits.setdefault(split, []).extend(annotations[key] for key in keys)
    names = {box.name for split in splits.values() for one in split for box in one.boxes}
    dataset = assemble("VOC", sorted(names), splits)
    if left_out:
        dataset.notes.append(f"Left out {left_out} images that belong to no split.")
    return dataset


def _is_split_list(path: Path) -> bool:
    folders = [part.lower() for part in path.parts[-3:-1]]
    return (folders[-1:] == ["imagesets"] or folders == ["imagesets", "main"]) and (
        path.stem.lower() == "trainval" or split_called(path.stem) is not None
    )


def _root_of(split_list: Path) -> Path:
    return split_list.parents[2 if split_list.parent.name.lower() == "main" else 1]


def _keyed(paths: Iterable[Path], root: Path) -> dict[str, Path]:
    keyed: dict[str, Path] = {}
    for path in paths:
        folders = path.parts[len(root.parts) : -1]
        if not any(name.lower() in _MASKS for name in folders):
            kept = [name for name in folders if name.lower() not in _CONTAINERS]
            key = clean_name("/".join([*kept, path.stem]))
            if keyed.setdefault(key, path) != path:
                raise UserError(f"{keyed[key]} and {path} have one id, {key}")
    return keyed


def _pair_up(root: Path) -> dict[str, Annotation]:
    images = _keyed(files_under(root, IMAGE_SUFFIXES), root)
    files = _keyed(annotation_files(root), root)
    annotations = {key: Annotation(image) for key, image in images.items()}
    for key, path in files.items():
        if (tree := _parse(path)).tag.lower() != "annotation":
            if key in images:
                raise UserError(f"{path}: expected <annotation>, found <{tree.tag}>")
            continue
        # <filename> goes stale when files are renamed, so it is only the last resort.
        stated = PureWindowsPath(clean_name(tree.findtext("filename", ""))).stem
        by_filename = key[: key.rfind("/") + 1] + stated
        if key not in images and by_filename in images and by_filename not in files:
            key = by_filename
            if other := annotations[key].source:
                raise UserError(f"{other} and {path} both describe {images[key]}")
        # Without an image, this fails once a split asks for it.
        image = images.get(key, path.with_suffix(".*"))
        annotations[key] = Annotation(image, path, _boxes(tree, path), _size(tree, path))
    return annotations


def _listed(lists: Sequence[Path], annotations: dict[str, Annotation]) -> dict[str, list[str]]:
    chosen: dict[str, list[str]] = {}
    for path in lists:
        keys = chosen.setdefault(split_called(path.stem) or "trainval", [])
        for index, line in read_lines(path):
            name = PureWindowsPath(clean_name(line))
            spellings = name.as_posix(), name.as_posix().removesuffix(name.suffix), name.stem
            if (key := next((key for key in spellings if key in annotations), None)) is None:
                raise UserError(f"{path}, line {index}: the image {line} is missing")
            keys.append(key)
    both, validation = chosen.pop("trainval", []), set(chosen.get("val", []))
    if both and not chosen.get("train"):
        chosen["train"] = [key for key in both if key not in validation]
    return {split: list(dict.fromkeys(keys)) for split, keys in chosen.items()}


def _by_folder(annotations: dict[str, Annotation]) -> dict[str, list[str]]:
    chosen: dict[str, list[str]] = {}
    loose: list[str] = []
    for key in annotations:
        split = next(filter(None, map(split_called, key.split("/")[:-1])), None)
        (chosen.setdefault(split, []) if split else loose).append(key)
    return {"train": loose} | chosen if loose else chosen


def _parse(path: Path) -> Element:
    try:
        tree: Element = ElementTree.fromstring(path.read_bytes().lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path}: broken XML: {error}") from None
    for element in tree.iter():
        element.tag = element.tag.rpartition("}")[2]
    return tree


def _size(tree: Element, path: Path) -> tuple[float, float]:
    width, height = (
        number(tree.findtext(f"size/{side}", "").strip() or 0, f"{path}, <{side}>")
        for side in ("width", "height")
    )
    return width, height


def _boxes(tree: Element, path: Path) -> list[Box]:
    boxes = []
    for index, item in enumerate(tree.iterfind("object"), 1):
        where = f"{path}, object {index}"
        name = class_name(item.findtext("name"), where)
        x1, y1, x2, y2 = (
            number(item.findtext(f"bndbox/{tag}"), f"{where}, <{tag}>") for tag in _CORNERS
        )
        difficult = item.findtext("difficult", "").strip().lower() in ("1", "1.0", "true")
        boxes.append(Box(name, (x1, y1, x2, y2), Kind.DIFFICULT if difficult else Kind.ORDINARY))
    return boxes
