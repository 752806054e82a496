"""Which images belong to which split, which are held out, and which `eval` scores."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from detectors.data.record import Dataset, Report, Sample
from detectors.errors import UserError

T = TypeVar("T")
HoldOut = Callable[[Sequence[Sample]], list[bool]]
SPLITS = ("train", "val", "test")
# Images that the data gives to no one split: a trainval list, or files without a split's name.
ALL = "all"
_SPELLINGS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_HELD_OUT_SHARE = 0.1
_TWINS_NAMED = 50


def split_called(name: str) -> str | None:
    """The split that a word such as "Valid" or "train2017" stands for."""
    return _SPELLINGS.get(re.sub(r"[-_ ]?\d*$", "", name.lower()))


def split_of_list(path: Path) -> str | None:
    return ALL if path.stem.lower() == "trainval" else split_called(path.stem)


def split_of_json(path: Path, root: Path) -> str:
    """By its name, or else by the nearest folder that is named for a split."""
    names = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", path.stem)
    stated = {split for name in names if (split := split_called(name))}
    if stated or "trainval" in path.stem.lower():
        return stated.pop() if len(stated) == 1 else ALL
    folders = [root.name, *path.relative_to(root).parts[:-1]]
    return next(filter(None, map(split_called, folders[::-1])), ALL)


def split_of_folders(folders: Iterable[Sequence[str]]) -> str | None:
    """By the first folder that has a split's name as its only word, numbers aside."""
    names = ([word for word in words if not word.isdigit()] for words in folders)
    return next((name[0] for name in names if len(name) == 1 and name[0] in SPLITS), None)


def group_images(
    images: Sequence[Path],
    listed: Mapping[str, Sequence[Path]],
    split_of: Callable[[Path], str | None],
    labelled: Collection[Path],
    report: Report,
) -> dict[str, list[Path]]:
    """By the split lists, and for a split that has none, by the folders' names."""
    groups = defaultdict(list, {split: list(group) for split, group in listed.items()})
    taken, left_out = {image for group in groups.values() for image in group}, 0
    for image in (image for image in images if image not in taken):
        split = split_of(image)
        if listed and (not split or split in listed or image not in labelled):
            left_out += 1
        else:
            groups[split or ALL].append(image)
    if left_out:
        report.notes.append(f"Left out {left_out} images that no split lists.")
    if not listed and ALL in groups and "train" in groups:
        report.notes.append(f"{len(groups[ALL])} images outside the splits' folders join train.")
        groups["train"] += groups.pop(ALL)
    return groups


def stated_splits(
    groups: Mapping[str, Sequence[T]], image_of: Callable[[T], Hashable], report: Report
) -> dict[str, list[T]]:
    """Splits from a reader's groups. What only ALL holds is for training, if nothing else is."""
    if "train" in groups and not groups["train"] and not groups.get(ALL):
        raise UserError("the train split lists no images")
    splits = {name: list(groups[name]) for name in SPLITS if groups.get(name)}
    taken = {image_of(one) for split in splits.values() for one in split}
    rest = [one for one in groups.get(ALL, []) if image_of(one) not in taken]
    if rest and "train" not in splits:
        return {"train" if splits else ALL: rest} | splits
    if rest:
        report.notes.append(
            f"Left out {len(rest)} images that belong to no split, such as {image_of(rest[0])}."
        )
    return splits


def held_out_by_hash(samples: Sequence[Sample]) -> list[bool]:
    """An image's own bytes decide: adding others does not move it, and copies stay together."""
    held = [one.digest < _HELD_OUT_SHARE * 2**64 for one in samples]
    # Even a tiny set needs an image with boxes on each side.
    labelled = [index for index, one in enumerate(samples) if one.has_objects]
    labelled.sort(key=lambda index: samples[index].digest)
    lowest, highest = (samples[index].digest for index in (labelled[0], labelled[-1]))
    if lowest == highest:
        return [index == labelled[0] for index in range(len(samples))]
    return [
        one.digest == lowest or (chosen and one.digest != highest)
        for one, chosen in zip(samples, held, strict=True)
    ]


def held_out_by_seed(samples: Sequence[Sample]) -> list[bool]:
    """The tenth that runs of release 0.1.0 validated on. Only their files still ask for it."""
    random, held = np.random.RandomState(0), np.zeros(len(samples), bool)
    labelled = np.array([one.has_objects for one in samples])
    for group, at_least in ((np.flatnonzero(labelled), 1), (np.flatnonzero(~labelled), 0)):
        held[random.permutation(group)[: max(round(len(group) / 10), at_least)]] = True
    return list(held)


def with_validation(dataset: Dataset, hold_out: HoldOut = held_out_by_hash) -> Dataset:
    """As `train` sees the data: a lone split, or a train split without a val, gives up a tenth."""
    splits = dataset.splits
    if len(splits) > 1 and ("val" in splits or "train" not in splits):
        return dataset
    source, samples = next(iter(splits.items()))
    if sum(one.has_objects for one in samples) < 2:
        return dataset
    parts: dict[str, list[Sample]] = {"train": [], "val": []}
    for one, held in zip(samples, hold_out(samples), strict=True):
        parts["val" if held else "train"].append(one)
    return dataset.with_splits(
        parts | {name: rest for name, rest in splits.items() if name != source},
        f"No separate validation split: held out {len(parts['val'])} of the {len(samples)} images.",
    )


def for_training(dataset: Dataset, hold_out: HoldOut = held_out_by_hash) -> Dataset:
    dataset = with_validation(dataset, hold_out)
    if len(dataset.splits) == 1:
        raise UserError("training needs two images with boxes, one of them to validate on")
    for name in ("train", "val"):
        dataset.split(name)
    return dataset.with_splits(dataset.splits, *twin_notes(dataset))


def for_inspection(dataset: Dataset) -> Dataset:
    """A lone val or test split stays whole, since it is most likely meant for `eval`."""
    if dataset.splits.keys() & {"train", ALL}:
        dataset = with_validation(dataset)
    splits = {"train" if name == ALL else name: rest for name, rest in dataset.splits.items()}
    return dataset.with_splits(splits, *twin_notes(dataset))


def for_scoring(dataset: Dataset, asked: str | None, trained_on: Collection[int]) -> Dataset:
    """The one split that `eval` scores. `trained_on` is empty if the weights do not say."""
    name = asked and (split_called(asked) or asked)
    (first, samples), *others = dataset.splits.items()
    if name == "val" and first == ALL:  # The default's name must not make a tenth of a hold-out.
        name = None
    unseen = [one for one in samples if one.digest not in trained_on]
    lacks_validation = first in ("train", ALL) and "val" not in dataset.splits
    is_training_data = 2 * len(unseen) < len(samples) and any(one.has_objects for one in unseen)
    if is_training_data and (lacks_validation or not others) and name in (None, "val"):
        note = f"Left out the {len(samples) - len(unseen)} images that the model was trained on."
        return dataset.with_splits({"val": unseen}, note)
    # Weights without a record were validated on the seeded tenth, if this is their training data.
    whole = not others and (name == ALL or (name is None and (trained_on or first != "train")))
    if lacks_validation and name != "test" and not whole:
        dataset = with_validation(dataset, held_out_by_hash if trained_on else held_out_by_seed)
    name = name or ("val" if "val" in dataset.splits else list(dataset.splits)[-1])
    samples, notes = dataset.split(name), []
    if count := sum(one.digest in trained_on for one in samples):
        notes.append(
            f"The model was trained on {count} of these {len(samples)} images, "
            "so the scores flatter it."
        )
    elif not trained_on:
        notes.append("These weights do not record their training images; some may be among these.")
    return dataset.with_splits({name: samples}, *notes)


def twins(dataset: Dataset) -> list[list[tuple[str, Sample]]]:
    """Each group of identical image files that lies in more than one split."""
    groups = defaultdict(list)
    for name, samples in dataset.splits.items():
        for one in samples:
            groups[one.digest].append((name, one))
    return [group for group in groups.values() if len({name for name, _ in group}) > 1]


def twin_notes(dataset: Dataset) -> list[str]:
    groups = twins(dataset)
    heading = f"{len(groups)} images are identical in different splits, which flatters the scores:"
    notes = [heading] if groups else []
    for group in groups[:_TWINS_NAMED]:
        names = (f"{one.path.name} ({split})" for split, one in group[:_TWINS_NAMED])
        notes.append("  " + " = ".join(names))
    if len(groups) > _TWINS_NAMED:
        notes.append(f"  and {len(groups) - _TWINS_NAMED} more, which inspect --json lists")
    for name, samples in dataset.splits.items():
        if copies := len(samples) - len({one.digest for one in samples}):
            notes.append(f"{copies} images of the {name} split are copies of others in it.")
    return notes
