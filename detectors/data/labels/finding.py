"""Finds an image by its name, anywhere under the data set's folder. Every format uses this.

Folders that repeat each other's names, such as images/ and masks/, are rivals. Among rivals, a
label file looks only in those that fit it best, by the words in their paths: labels/train goes with
images/train, and Annotations_test with JPEGImages_test. An image that is not there is missing.
Sharing a word does not put masks/train before a flat images/.
"""

import functools
import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from detectors.data.images import IMAGE_SUFFIXES
from detectors.data.labels.text import clean_name
from detectors.data.record import Repair, Report
from detectors.data.splits import split_called
from detectors.errors import UserError
from detectors.support.files import files_under

# These say what a folder holds, not which part of the data set it is.
_IMAGES = {"images", "image", "imgs", "img", "jpegimages", "pngimages"}
_CONTAINERS = _IMAGES | {"data", "obj", "set", "horizontal", "bounding", "boxes", "hbb"}
_CONTAINERS |= {"annotations", "annotation", "annots", "labels", "label", "xmls", "xml", "txt"}
# These say that a folder's pictures were made from others.
_DERIVED = re.compile(r"masks?|segs?|segmentation.*|gt|depth|vis|visuali[sz].*|overlays?|previews?")
# More rivals than this are narrowed down first, or comparing them would take quadratic time.
_FEW = 8


@functools.lru_cache(maxsize=4096)
def words(text: str) -> tuple[str, ...]:
    found = re.findall(r"[^\W\d_]+|\d+", clean_name(text).lower())
    return tuple(split_called(word) or word for word in found if word not in _CONTAINERS)


class Wanted(NamedTuple):
    source: Path  # The file that asks for the image.
    name: str  # With or without folders and a suffix.
    hint: str = ""  # More words on where it lies, such as the name of a split's list.
    other_name: str = ""  # Counts only if `name` finds nothing.


class Asker(NamedTuple):
    """All that decides which folder an image is taken from."""

    folder: str
    hint: str
    stated_folders: tuple[str, ...]


class Fit(NamedTuple):
    """How well a folder of images goes with an asker. Earlier fields weigh more."""

    stated_folders: int
    same_words: bool
    shared_words: int
    image_adds_no_words: bool
    source_adds_no_words: bool
    shared_folders: int
    same_folder: bool


class Match(NamedTuple):
    source: Path
    asker: Asker
    fit: Fit
    images: list[Path]  # Several, if they fit equally well.

    def only_image(self) -> Path:
        first, *others = self.images
        if others:
            raise UserError(f"{self.source}: {first} and {others[0]} have one name; remove one")
        return first


class ImageIndex:
    def __init__(self, folder: Path, images: Iterable[Path] | None = None) -> None:
        self.folder = folder
        self.images = files_under(folder, IMAGE_SUFFIXES) if images is None else list(images)
        self._by_name: dict[str, dict[str, list[Path]]] = defaultdict(dict)  # Then by folder.
        for image in self.images:
            name = clean_name(image.name).lower()
            for key in {name, os.path.splitext(name)[0]}:
                self._by_name[key].setdefault(os.path.dirname(image), []).append(image)
        # By the suffix that is asked for, if any: a.png is no namesake of a.jpg.
        self._rivals: dict[str, dict[str, frozenset[str]]] = defaultdict(dict)
        for suffix, places in {(_suffix(k), frozenset(v)) for k, v in self._by_name.items()}:
            rivals = self._rivals[suffix]
            if not places <= rivals.get(min(places), set()):
                joined = places.union(*{rivals.get(place, places) for place in places})
                rivals |= dict.fromkeys(joined, joined)
        # Folders by each word, by all their words, and by each ending of their path.
        self._by_clue: dict[Sequence[str], set[str]] = defaultdict(set)
        self._called_images: set[str] = set()
        for place in {*map(os.path.dirname, self.images)}:
            if _IMAGES.intersection(re.findall("[a-z]+", place.removeprefix(str(folder)).lower())):
                self._called_images.add(place)
            for clue in (*self._words(place), self._words(place), *_endings(Path(place).parts)):
                self._by_clue[clue].add(place)
        self._best_folders = functools.cache(self._compare)

    def match_all(self, wanted: Sequence[Wanted], report: Report) -> list[Match | None]:
        """First where each image belongs. One that is elsewhere counts if no one else has it."""
        matches = [self._match(one, one.name) for one in wanted]
        used: dict[Asker, dict[str, int]] = defaultdict(dict)  # Folders, and the words they share.
        for match in filter(None, matches):
            used[match.asker][os.path.dirname(match.images[0])] = match.fit.shared_words
        # An image is elsewhere if the labels beside its own found a folder that shares more.
        most = {asker: max(places.values()) for asker, places in used.items()}
        matches = [m if m and m.fit.shared_words == most[m.asker] else None for m in matches]
        taken = {match.images[0] for match in matches if match}

        def is_free(match: Match) -> bool:
            """No one else has it, and it is not in a rival of the asker's own folders."""
            place, own = os.path.dirname(match.images[0]), used[match.asker].keys()
            is_stand_in = place not in own and not own.isdisjoint(self._rivals[""].get(place, ()))
            return match.images[0] not in taken and not is_stand_in

        for index, one in enumerate(wanted):
            if not matches[index]:
                names = (one.name, unquote(one.name), one.other_name)
                found = (self._match(one, name) for name in (*names, *map(_without_suffix, names)))
                matches[index] = next(filter(is_free, filter(None, found)), None)
                report.repairs[Repair.FOUND_ELSEWHERE] += bool(matches[index])
        return matches

    def find_all(self, wanted: Sequence[Wanted], report: Report) -> list[Path]:
        images = []
        for one, match in zip(wanted, self.match_all(wanted, report), strict=True):
            if match is None:
                raise self.not_found(one)
            images.append(match.only_image())
        return images

    def not_found(self, wanted: Wanted) -> UserError:
        name = _without_suffix(wanted.name.replace("\\", "/").rpartition("/")[2])
        missing = f"{wanted.source}: the image {wanted.name} is missing from"
        for file in sorted(self.folder.rglob(f"{glob.escape(name)}.*")):
            if file.suffix.lower() in IMAGE_SUFFIXES:
                return UserError(
                    f"{missing} its folder, and {file} is another picture of that name"
                )
            if file.suffix.lower() not in (".txt", ".xml", ".json"):
                return UserError(f"{wanted.source}: {file} is no kind of image that we read")
        cure = "" if self.images else ", which holds no images; give a folder that has both"
        return UserError(f"{missing} {self.folder}{cure}")

    def _words(self, place: str) -> tuple[str, ...]:
        return words(place.removeprefix(str(self.folder)))

    def _match(self, wanted: Wanted, stated: str) -> Match | None:
        *folders, name = clean_name(stated).replace("\\", "/").split("/")
        if not (named := self._by_name.get(name.lower())):
            return None
        asker = Asker(os.path.dirname(wanted.source), wanted.hint, tuple(folders))
        fit, places = self._best_folders(asker, self._rivals[_suffix(name)][next(iter(named))])
        images = [image for place in sorted(named.keys() & places) for image in named[place]]
        exact = [image for image in images if name in (image.name, image.stem)]
        return Match(wanted.source, asker, fit, exact or images) if fit and images else None

    def _compare(self, asker: Asker, places: Set[str]) -> tuple[Fit | None, set[str]]:
        """The best fit among the `places`, and those that have it."""
        own = self._words(asker.folder) + words(asker.hint)
        known = {*own, *words("/".join(asker.stated_folders))}
        rarest_first = sorted(known, key=lambda word: (len(self._by_clue[word]), word))
        wordless = places & self._by_clue[()]
        for clue in (*_endings(asker.stated_folders), own, *rarest_first, ()):
            if len(places) > _FEW:
                places = places & self._by_clue[clue] or places
        if not (places := self._originals(places | wordless, asker, known)):
            return None, set()

        def fit(place: str) -> Fit:
            theirs, parts = self._words(place), Path(place).parts
            return Fit(
                stated_folders=len({*_endings(parts)} & {*_endings(asker.stated_folders)}),
                same_words=theirs == own,
                shared_words=len(known.intersection(theirs)),
                image_adds_no_words=known.issuperset(theirs),
                source_adds_no_words=known.issubset(theirs),
                shared_folders=len({*parts} & {*Path(asker.folder).parts}),
                same_folder=place == asker.folder,
            )

        fits = {place: fit(place) for place in places}
        # A folder named for the labels, and for nothing else, rules out those with other words.
        if any(one.shared_words and one.image_adds_no_words for one in fits.values()):
            places = {p for p, f in fits.items() if f.image_adds_no_words or f.source_adds_no_words}
        best = max(fits[place] for place in places)
        return best, {place for place in places if fits[place] == best}

    def _originals(self, places: Set[str], asker: Asker, known: Set[str]) -> Set[str]:
        """Without those whose other words mark them as masks and the like."""
        added = {p: {w for w in self._words(p) if not w.isdigit()} - known for p in places}
        nearness = {p: len(os.path.commonpath([p, asker.folder])) for p in places}
        called_images = places & self._called_images
        # Any word counts against a folder if one that is just called images lies as near.
        plain = max((nearness[p] for p in called_images if not added[p]), default=0)
        kept = {p for p in places if not added[p] or p in called_images or nearness[p] > plain}
        kept = {p for p in kept if not any(map(_DERIVED.fullmatch, added[p]))}
        # The word may also be a class's, as in images/mask.
        return kept or (called_images if self._called_images else places)


def _endings(folders: Sequence[str]) -> list[str]:
    """The longest first."""
    return ["/" + "/".join(folders[start:]) for start in range(len(folders))]


def _suffix(name: str) -> str:
    suffix = os.path.splitext(name)[1].lower()
    return suffix if suffix in IMAGE_SUFFIXES else ""


def _without_suffix(name: str) -> str:
    return name[: len(name) - len(_suffix(name))]
