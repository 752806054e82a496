"""For the formats with a label file for each image: which file is whose."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from detectors.data.labels.annotations import Annotation, Groups
from detectors.data.labels.finding import ImageIndex, Match, Wanted, words
from detectors.data.labels.text import holds_boxes, read_lines, refuse_other_format
from detectors.data.record import Report
from detectors.data.splits import ALL, group_images, split_of_folders, split_of_list
from detectors.errors import UserError


class Pairing:
    """`labels` gives each labelled image's file, and `orphans` the label files without an image."""

    def __init__(self, index: ImageIndex, files: Sequence[Wanted], report: Report) -> None:
        self.index, self.report = index, report
        matches = index.match_all(files, report)
        self.labels = _best_claims(filter(None, matches), report)
        lost = (one for one, match in zip(files, matches, strict=True) if not match)
        # A text file may as well be a list, or a README.
        self.orphans = [
            one for one in lost if one.source.suffix.lower() == ".xml" or holds_boxes(one.source)
        ]

    def by_lists_or_folders(self, lists: Collection[Path]) -> Groups:
        root, images = self.index.folder, self._without_copies(lists)
        listable = ImageIndex(root, images if lists else [])
        listed: dict[str, list[Path]] = defaultdict(list)
        for path in lists:
            listed[split_of_list(path) or ALL] += listed_images(listable, path, self.report)

        def split_of(image: Path) -> str | None:
            files = image, self.labels.get(image, image)
            names = (name for file in files for name in file.relative_to(root).parts[:-1])
            return split_of_folders(map(words, names))

        groups = group_images(images, listed, split_of, self.labels, self.report)
        return self.annotations(groups, whole_folders=not lists)

    def annotations(self, groups: Mapping[str, Iterable[Path]], whole_folders: bool) -> Groups:
        """Still without boxes. A list picks some of a folder's images, but a folder has all."""
        made = {i: Annotation(i, self.labels.get(i)) for group in groups.values() for i in group}
        used = {one.source.parent for one in made.values() if one.source}
        for orphan in self.orphans:
            if whole_folders and (orphan.source.parent in used or not used):
                raise self.index.not_found(orphan)
        if count := len(self.orphans):
            self.report.notes.append(f"Left out {count} label files that have no image.")
        self._refuse_mixed_formats(image for image in made if image not in self.labels)
        return {split: [made[i] for i in dict.fromkeys(group)] for split, group in groups.items()}

    def _without_copies(self, lists: Iterable[Path]) -> list[Path]:
        """Masks and drawings carry the names of labelled images. They are no backgrounds."""
        images, names = self.index.images, {image.stem for image in self.labels}
        lines = (line.replace("\\", "/") for path in lists for line in read_lines(path).values())
        listed = {folder for line in lines for folder in line.split("/")[-2:-1]}
        copies = {i.parent for i in images if i.stem in names and i.parent.name not in listed}
        copies -= {image.parent for image in self.labels}
        self.report.notes += [
            f"Left out the {n} unlabelled images in {folder}: labelled ones have the same names."
            for folder, n in Counter(i.parent for i in images if i.parent in copies).items()
        ]
        return [image for image in images if image.parent not in copies]

    def _refuse_mixed_formats(self, unlabelled: Iterable[Path]) -> None:
        """LabelImg switches its format at a click. The other format's images are no backgrounds."""
        folders = defaultdict(set)
        for image, source in self.labels.items():
            folders[image.parent].add(source.parent)
        stems = (folder / image.stem for image in unlabelled for folder in folders[image.parent])
        for path in (f"{stem}{suffix}" for stem in stems for suffix in (".xml", ".txt", ".json")):
            if os.path.isfile(path) and holds_boxes(Path(path)):
                raise UserError(
                    f"{path} is in another format than the labels beside it; convert it"
                )


def listed_images(index: ImageIndex, path: Path, report: Report) -> list[Path]:
    # Some lists have more columns, such as the label file's name.
    wanted = [Wanted(path, line, path.stem, line.split()[0]) for line in read_lines(path).values()]
    return index.find_all(wanted, report)


def _best_claims(matches: Iterable[Match], report: Report) -> dict[Path, Path]:
    """A folder that loses an image to a better-placed one is a backup, or another kind of label."""
    winners: dict[Path, Match] = {}
    beaten: dict[Path, Path] = {}
    for match in sorted(matches, key=_strength, reverse=True):
        if (best := winners.setdefault(match.images[0], match)) is match:
            continue
        if _strength(match) == _strength(best) or match.source.parent == best.source.parent:
            refuse_other_format(match.source)
            raise UserError(f"{best.source} and {match.source} both describe {match.only_image()}")
        beaten[match.source.parent] = best.source.parent
    for source, _, _, images in winners.values():
        if len(images) > 1:
            refuse_other_format(source)
        if source.parent in beaten and holds_boxes(source):
            raise UserError(
                f"{source.parent} and {beaten[source.parent]} label some of the same images, but "
                f"only the first has {source.name}; merge them, or move one away"
            )
    report.notes += [
        f"Left out {worse}: {better} labels the same images." for worse, better in beaten.items()
    ]
    return {m.only_image(): m.source for m in winners.values() if m.source.parent not in beaten}


def _strength(match: Match) -> tuple[int, ...]:
    """The fit by words. Then a `labels` folder beats files that lie among the images."""
    in_labels = "labels" in map(str.lower, match.source.parts)
    return *match.fit[:5], in_labels and not match.fit.same_folder
