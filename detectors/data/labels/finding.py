"""Finds an image by its name, anywhere under the data set's folder. Every format uses this.

Where several images have the name, the words in their folders' names decide: labels/train goes
with images/train, and Annotations_test with JPEGImages_test. If those cannot, it is an error.
"""

import functools
import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from detectors.data.images import IMAGE_SUFFIXES
from detectors.data.labels.annotations import clean_name
from detectors.data.record import Report
from detectors.data.splits import split_called
from detectors.errors import UserError
from detectors.support.files import files_under

# These say what a folder holds, not which part of the data set it is.
_CONTAINERS = {"images", "image", "imgs", "img", "jpegimages", "pngimages", "data", "obj", "set"}
_CONTAINERS |= {"annotations", "annotation", "annots", "labels", "label", "xmls", "xml", "txt"}
_CONTAINERS |= {"horizontal", "bounding", "boxes", "hbb"}
Words = tuple[str, ...]


@functools.lru_cache(maxsize=4096)
def words(text: str) -> Words:
    found = re.findall(r"[^\W\d_]+|\d+", clean_name(text).lower())
    return tuple(split_called(word) or word for word in found if word not in _CONTAINERS)


class Wanted(NamedTuple):
    source: Path  # The file that asks for the image.
    name: str  # With or without folders and a suffix.
    hint: str = ""  # More words on where it lies, such as the name of a split's list.
    other_name: str = ""  # Counts only if `name` finds nothing.


class Fit(NamedTuple):
    """How well an image's folder goes with the file that asks for it. Earlier fields weigh more."""

    stated_folders: int
    same_words: bool
    shared_words: int
    image_adds_no_words: bool
    source_adds_no_words: bool
    same_folder: bool
    same_spelling: bool


class Match(NamedTuple):
    fit: Fit
    image: Path
    rival: Path | None = None  # Another image that fits as well.

    def only_image(self, source: Path) -> Path:
        if self.rival:
            raise UserError(f"{source}: {self.image} and {self.rival} have one name; remove one")
        return self.image


class ImageIndex:
    def __init__(self, folder: Path, images: Iterable[Path] | None = None) -> None:
        self.folder, self._prefix = folder, str(folder)
        self.images = files_under(folder, IMAGE_SUFFIXES) if images is None else list(images)
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for image in self.images:
            name = clean_name(image.name).lower()
            for key in {name, os.path.splitext(name)[0]}:
                self._by_name[key].append(image)
        self._places = {frozenset(self.words_of(image)) for image in self.images}
        self._names_are_unique = all(len(images) == 1 for images in self._by_name.values())

    def words_of(self, file: Path) -> Words:
        return words(os.path.dirname(file).removeprefix(self._prefix))

    def match_all(self, wanted: Sequence[Wanted], report: Report) -> list[Match | None]:
        """First where each image belongs. One that is elsewhere counts if no one else has it."""
        matches = [self._match(one, one.name) for one in wanted]
        taken = {match.image for match in matches if match}
        for index, one in enumerate(wanted):
            if matches[index] is None:
                names = (one.name, unquote(one.name), one.other_name)
                spellings = [*names, *filter(None, map(_without_suffix, names))]
                found = (self._match(one, name, self._names_are_unique) for name in spellings)
                matches[index] = next((m for m in found if m and m.image not in taken), None)
                report.repairs["images found under another name or folder"] += bool(matches[index])
        return matches

    def find_all(self, wanted: Sequence[Wanted], report: Report) -> list[Path]:
        images = []
        for one, match in zip(wanted, self.match_all(wanted, report), strict=True):
            if match is None:
                raise self.not_found(one)
            images.append(match.only_image(one.source))
        return images

    def not_found(self, wanted: Wanted) -> UserError:
        name = wanted.name.replace("\\", "/").rpartition("/")[2]
        pattern = f"{glob.escape(_without_suffix(name) or name)}.*"
        for namesake in sorted(self.folder.rglob(pattern)):
            if namesake.suffix.lower() in IMAGE_SUFFIXES:
                return UserError(
                    f"{wanted.source}: the image {wanted.name} is missing from its folder, "
                    f"and {namesake} belongs with other labels"
                )
            if namesake.suffix.lower() not in (".txt", ".xml", ".json"):
                return UserError(f"{wanted.source}: {namesake} is no kind of image that we read")
        return UserError(f"{wanted.source}: the image {wanted.name} is missing from {self.folder}")

    def _match(self, wanted: Wanted, stated: str, anywhere: bool = False) -> Match | None:
        *folders, name = clean_name(stated).replace("\\", "/").split("/")
        own = self.words_of(wanted.source) + words(wanted.hint)
        known = {*own, *words("/".join(folders))}
        matches = []
        for image in self._by_name.get(name.lower(), ()):
            place = self.words_of(image)
            pairs = zip(image.parts[-2::-1], folders[::-1], strict=False)
            fit = Fit(
                stated_folders=next((i for i, (a, b) in enumerate(pairs) if a != b), len(folders)),
                same_words=place == own,
                shared_words=len(known.intersection(place)),
                image_adds_no_words=known.issuperset(place),
                source_adds_no_words=known.issubset(place),
                same_folder=os.path.dirname(image) == os.path.dirname(wanted.source),
                same_spelling=name in (image.name, image.stem),
            )
            at_home = fit.image_adds_no_words or fit.source_adds_no_words
            # If the labels have an image folder of their own, another's picture is not theirs.
            if at_home or anywhere or not self._has_own_folder(frozenset(known)):
                matches.append(Match(fit, image))
        matches.sort(key=lambda match: match.fit, reverse=True)
        if len(matches) > 1 and matches[0].fit == matches[1].fit:
            return matches[0]._replace(rival=matches[1].image)
        return matches[0] if matches else None

    def _has_own_folder(self, known: frozenset[str]) -> bool:
        return any(place and place <= known for place in self._places)


def _without_suffix(name: str) -> str:
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in IMAGE_SUFFIXES else ""
