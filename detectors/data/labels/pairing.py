"""For the formats with a label file for each image: which file is whose, and in which split."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from detectors.data.labels.annotations import read_lines
from detectors.data.labels.finding import ImageIndex, Match, Wanted, words
from detectors.data.labels.other_formats import refuse_other_format
from detectors.data.record import Report
from detectors.data.splits import ALL, SPLITS, split_of_list
from detectors.errors import UserError

# A box in VOC, in LabelMe or in YOLO.
_BOX = re.compile(rb'<object\b|"points"|\A\s*\d[\d.]*([ \t,;]+[-\d.e]+){4}', re.IGNORECASE)


def pair_up(
    index: ImageIndex, files: Sequence[Wanted], report: Report
) -> tuple[dict[Path, Path], list[Wanted]]:
    """Each labelled image's file, and the files in those same folders that have no image."""
    matches = index.match_all(files, report)
    claims: dict[Path, list[tuple[Path, Match]]] = defaultdict(list)
    for wanted, match in zip(files, matches, strict=True):
        if match:
            claims[match.image].append((wanted.source, match))
    # A folder that loses an image to a better-placed one is a backup, or another kind of label.
    beaten: dict[Path, Path] = {}
    for image, claimants in claims.items():
        best, *others = (
            sorted(claimants, key=_strength, reverse=True) if claimants[1:] else claimants
        )
        for other in others:
            if _strength(other) == _strength(best) or other[0].parent == best[0].parent:
                refuse_other_format(other[0])
                other[1].only_image(other[0])
                raise UserError(f"{best[0]} and {other[0]} both describe {image}")
            beaten[other[0].parent] = best[0].parent
    labels = {}
    for image, claimants in claims.items():
        for source, match in claimants:
            if source.parent not in beaten:
                if match.rival:
                    refuse_other_format(source)
                labels[match.only_image(source)] = source
        if image not in labels and holds_boxes(source := claimants[0][0]):
            raise UserError(
                f"{source.parent} and {beaten[source.parent]} label some of the same images, but "
                f"only the first has {source.name}; merge them, or move one away"
            )
    report.notes += [
        f"Left out {worse}: {better} labels the same images." for worse, better in beaten.items()
    ]
    used = {source.parent for source in labels.values()}
    unmatched = (wanted for wanted, match in zip(files, matches, strict=True) if not match)
    return labels, [wanted for wanted in unmatched if wanted.source.parent in used or not used]


def holds_boxes(path: Path) -> bool:
    return bool(_BOX.search(path.read_bytes().removeprefix(b"\xef\xbb\xbf")))


def refuse_mixed_formats(images: Iterable[Path], labels: Mapping[Path, Path]) -> None:
    """LabelImg switches its format at a click. The other format's images are no backgrounds."""
    folders = defaultdict(set)
    for image, source in labels.items():
        folders[image.parent].add(source.parent)
    for image in (image for image in images if image not in labels):
        for folder in folders[image.parent]:
            for path in (folder / f"{image.stem}{suffix}" for suffix in (".xml", ".txt", ".json")):
                if os.path.isfile(path) and holds_boxes(path):
                    raise UserError(
                        f"{path} is in another format than the labels beside it; convert it"
                    )


def _strength(claim: tuple[Path, Match]) -> tuple[int, ...]:
    source, match = claim
    return *match.fit[:5], not match.fit.same_folder and "labels" in map(str.lower, source.parts)


def group_images(
    index: ImageIndex, labels: Mapping[Path, Path], lists: Collection[Path], report: Report
) -> dict[str, list[Path]]:
    """By the split lists, and for a split that has none, by the folders' names."""
    lines = (line.replace("\\", "/") for path in lists for _, line in read_lines(path))
    stated = {folder for line in lines for folder in line.split("/")[-2:-1]}
    images = _without_copies(index.images, labels, stated, report)
    groups: dict[str, list[Path]] = defaultdict(list)
    listable = ImageIndex(index.folder, images if lists else [])
    for path in lists:
        groups[split_of_list(path) or ALL] += listed_images(listable, path, report)
    listed, closed = {image for group in groups.values() for image in group}, {*groups}
    left_out = 0
    for image in (image for image in images if image not in listed):
        split = _split_of_folder(index, image) or _split_of_folder(index, labels.get(image, image))
        if lists and (not split or split in closed or image not in labels):
            left_out += 1
        else:
            groups[split or ALL].append(image)
    if left_out:
        report.notes.append(f"Left out {left_out} images that no split lists.")
    if not lists and ALL in groups and "train" in groups:
        report.notes.append(f"{len(groups[ALL])} images outside the splits' folders join train.")
        groups["train"] += groups.pop(ALL)
    return {split: list(dict.fromkeys(group)) for split, group in groups.items()}


def listed_images(index: ImageIndex, path: Path, report: Report) -> list[Path]:
    # Some lists have more columns, such as the label file's name.
    wanted = [Wanted(path, line, path.stem, line.split()[0]) for _, line in read_lines(path)]
    return index.find_all(wanted, report)


def _split_of_folder(index: ImageIndex, file: Path) -> str | None:
    for name in file.relative_to(index.folder).parts[:-1]:
        letters = [word for word in words(name) if not word.isdigit()]
        if len(letters) == 1 and letters[0] in SPLITS:
            return letters[0]
    return None


def _without_copies(
    images: Sequence[Path],
    labels: Collection[Path],
    listed_folders: Collection[str],
    report: Report,
) -> list[Path]:
    """Masks and drawings carry the names of labelled images. As backgrounds they would do harm."""
    names, folders = {image.stem for image in labels}, {image.parent for image in labels}
    copies = {i.parent for i in images if i.stem in names and i.parent not in folders}
    copies = {folder for folder in copies if folder.name not in listed_folders}
    report.notes += [
        f"Left out the {count} unlabelled images in {folder}: labelled ones have the same names."
        for folder, count in Counter(i.parent for i in images if i.parent in copies).items()
    ]
    return [image for image in images if image.parent not in copies]
