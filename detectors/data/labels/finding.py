"""Finds an image by its name, anywhere under the data set's folder. Every format uses this.

Where several images have the name, the words in their folders' names decide: labels/train goes
with images/train, and Annotations_test with JPEGImages_test. If those cannot, it is an error.
"""

import functools
import glob
import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence, Set
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from detectors.data.images import IMAGE_SUFFIXES
from detectors.data.labels.annotations import clean_name
from detectors.data.record import Repair, Report
from detectors.data.splits import split_called
from detectors.errors import UserError
from detectors.support.files import files_under

# These say what a folder holds, not which part of the data set it is.
_CONTAINERS = {"images", "image", "imgs", "img", "jpegimages", "pngimages", "data", "obj", "set"}
_CONTAINERS |= {"annotations", "annotation", "annots", "labels", "label", "xmls", "xml", "txt"}
_CONTAINERS |= {"horizontal", "bounding", "boxes", "hbb"}
# Up to this many namesakes are compared one by one. More would take quadratic time.
_FEW = 8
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
    shared_folders: int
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
        self._by_name: dict[str, dict[str, list[Path]]] = defaultdict(dict)  # Then by folder.
        for image in self.images:
            name = clean_name(image.name).lower()
            for key in {name, os.path.splitext(name)[0]}:
                self._by_name[key].setdefault(os.path.dirname(image), []).append(image)
        self._names_are_unique = all(len(folders) == 1 for folders in self._by_name.values())
        self._words = {f: self._words_of(f) for f in {*map(os.path.dirname, self.images)}}
        # Folders by each word, by all their words, and by each ending of their path.
        self._by_clue: dict[Sequence[str], set[str]] = defaultdict(set)
        self._by_rarest_word: dict[str, list[str]] = defaultdict(list)
        counts = Counter(word for own in self._words.values() for word in own)
        for place, own in self._words.items():
            for clue in (*own, own, *_endings(Path(place).parts)):
                self._by_clue[clue].add(place)
            self._by_rarest_word[min(own, key=counts.__getitem__, default="")].append(place)
        self._homes = functools.cache(self._find_homes)

    def match_all(self, wanted: Sequence[Wanted], report: Report) -> list[Match | None]:
        """First where each image belongs. One that is elsewhere counts if no one else has it."""
        matches = [self._match(one, one.name) for one in wanted]
        taken = {match.image for match in matches if match}
        lost = [index for index, match in enumerate(matches) if match is None]
        for index in lost:
            one = wanted[index]
            names = (one.name, unquote(one.name), one.other_name)
            spellings = dict.fromkeys([*names, *filter(None, map(_without_suffix, names))])
            found = (self._match(one, name, self._names_are_unique) for name in spellings)
            matches[index] = next((m for m in found if m and m.image not in taken), None)
        matches = self._without_stand_ins(wanted, matches)
        report.repairs[Repair.FOUND_ELSEWHERE] += sum(bool(matches[index]) for index in lost)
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
                    f"and {namesake} is another picture of that name"
                )
            if namesake.suffix.lower() not in (".txt", ".xml", ".json"):
                return UserError(f"{wanted.source}: {namesake} is no kind of image that we read")
        cure = "" if self.images else ", which holds no images; give a folder that has both"
        return UserError(
            f"{wanted.source}: the image {wanted.name} is missing from {self.folder}{cure}"
        )

    def _words_of(self, folder: str) -> Words:
        return words(folder.removeprefix(self._prefix))

    def _match(self, wanted: Wanted, stated: str, anywhere: bool = False) -> Match | None:
        *folders, name = clean_name(stated).replace("\\", "/").split("/")
        if not (named := self._by_name.get(name.lower())):
            return None
        source = os.path.dirname(wanted.source)
        own = self._words_of(source) + words(wanted.hint)
        known = frozenset(own + words("/".join(folders)))
        plain, homes = self._homes(known)
        # If the labels have an image folder of their own, another's picture is not theirs.
        places: Set[str] = named.keys() & homes if homes and not anywhere else named.keys()
        if len(places) > _FEW:
            clues = (self._by_clue.get(clue, set()) for clue in (*_endings(folders), own))
            for telling in (*clues, *self._folders_by_word(known), plain):
                places = (places & telling or places) if len(places) > _FEW else places

        def fit(place: str, image: Path) -> Fit:
            theirs, parts = self._words[place], place.split(os.sep)
            pairs = zip(parts[::-1], folders[::-1], strict=False)
            return Fit(
                stated_folders=next((i for i, (a, b) in enumerate(pairs) if a != b), len(folders)),
                same_words=theirs == own,
                shared_words=len(known.intersection(theirs)),
                image_adds_no_words=place in plain,
                source_adds_no_words=known.issubset(theirs),
                shared_folders=len({*parts}.intersection(source.split(os.sep))),
                same_folder=place == source,
                same_spelling=stated == wanted.name and name in (image.name, image.stem),
            )

        matches = [
            Match(fit(place, image), image)
            for place in itertools.islice(places, _FEW)
            for image in named[place]
        ]
        matches.sort(key=lambda match: ([-field for field in match.fit], match.image))
        if len(places) > _FEW or (matches[1:] and matches[0].fit == matches[1].fit):
            return matches[0]._replace(rival=matches[1].image)
        return matches[0] if matches else None

    def _folders_by_word(self, known: Set[str]) -> list[set[str]]:
        return sorted((self._by_clue.get(word, set()) for word in sorted(known)), key=len)

    def _find_homes(self, known: frozenset[str]) -> tuple[set[str], set[str]]:
        """The folders with no words but these. If one has some: also those with them all."""
        near = (place for word in ("", *known) for place in self._by_rarest_word.get(word, ()))
        plain = {place for place in near if known.issuperset(self._words[place])}
        if not any(self._words[place] for place in plain):
            return plain, set()
        return plain, plain | set.intersection(*self._folders_by_word(known))

    def _without_stand_ins(
        self, wanted: Sequence[Wanted], matches: Sequence[Match | None]
    ) -> list[Match | None]:
        """Where an image is missing, a mask or another survey's picture may have its name.

        Such a folder shows itself: the labels beside this one found a better image than its own.
        """
        askers = [(os.path.dirname(one.source), one.hint) for one in wanted]
        found = [
            (index, askers[index], match, os.path.dirname(match.image))
            for index, match in enumerate(matches)
            if match and not match.fit.stated_folders
        ]
        used, outdone = defaultdict(set), defaultdict(set)
        for _, asker, _, place in found:
            used[asker].add(place)
        for _, asker, match, place in found:
            namesakes = self._by_name[clean_name(match.image.stem).lower()]
            for other in (namesakes.keys() & used[asker]) - {place}:
                outdone[asker, other].add(match.fit)
        stand_ins = {
            index
            for index, asker, match, place in found
            if any(better > match.fit for better in outdone.get((asker, place), ()))
        }
        return [None if index in stand_ins else match for index, match in enumerate(matches)]


def _endings(folders: Sequence[str]) -> list[str]:
    """The longest first."""
    return ["/" + "/".join(folders[start:]) for start in range(len(folders))]


def _without_suffix(name: str) -> str:
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in IMAGE_SUFFIXES else ""
