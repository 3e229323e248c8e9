"""Naming states and actions by text, and recognising one name in its several spellings."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from offline_eval.arrays import Ints
from offline_eval.tabular.spaces import MAX_STATES, Labels, Range, Record, Space

_WHOLE = re.compile(r"([+-]?(?:0|[1-9][0-9]{0,30}))(?:\.0*)?")
_NUMBER = re.compile(r"[+-]?(?:[0-9]{1,15}\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]{1,2})?")
_TRUTH = {"true": "1", "false": "0"}
_UNSEEN = re.compile(r"[\x00-\x1f\u00ad\u200b-\u200f\ufeff]")
# What Python and NumPy print around the parts of a tuple or an array.
_WRAPPING = re.compile(r"np\.(?=true|false)|(?<=true)_|(?<=false)_|np\.\w+\(|array\(|[][(){}'\"]")
# What tells variants apart: numbers, signs, and the tags of "drug B", "drugB" and "stage II".
_VARIANT = re.compile(r"(?<![^\W\d_])(?:[^\W\d_]|[IVX]+)(?![^\W\d_])|(?<=[a-z])[A-Z]$|[\W\d_]")


def label_of(element: Any) -> str:
    """An observation, action or cell as text. 1, 1.0, True and "1" are one element."""
    if isinstance(element, np.ndarray | np.generic):
        element = element.tolist()
    if isinstance(element, Mapping):
        element = sorted(f"{key}={label_of(part)}" for key, part in element.items())
    if isinstance(element, tuple | list):
        return "(" + ", ".join(map(label_of, element)) + ")"
    text = str(element).strip()
    whole = _WHOLE.fullmatch(text)
    return str(int(whole[1])) if whole else _TRUTH.get(text.lower(), text)


def labels_of(space: Space) -> Sequence[str]:
    """The label of every element, in order."""
    if isinstance(space, Labels):
        return space.labels
    return [space.label(index) for index in range(space.size)]


def is_whole(label: str) -> bool:
    return bool(_WHOLE.fullmatch(label))


def is_inferred(space: Space | None) -> bool:
    """Whether a space was read off a table, so that it may lack elements and its order is ours."""
    if isinstance(space, Labels):
        return bool(space.columns)
    return isinstance(space, Range) and space.inferred


def infer_space(labels: Sequence[str], columns: tuple[str, ...]) -> tuple[Space, Ints]:
    """The space that holds these labels, and the index of each. Their order does not matter.

    Whole numbers are their own indices, unless they are negative or as sparse as codes are.
    """
    distinct = set(labels)
    if all(map(is_whole, distinct)):
        numbers = list(map(int, labels))
        if min(numbers) >= 0 and max(numbers) < min(10_000 + 100 * len(distinct), MAX_STATES):
            return Range(max(numbers) + 1, inferred=True), np.array(numbers)
        ordered = sorted(distinct, key=int)
    else:
        ordered = sorted(distinct)
    return Labels(tuple(ordered), columns), _find(labels, ordered)


def locate(own: Space, space: Space) -> Ints:
    """The index in `space` of each element of `own`, by label; −1 where it has none."""
    if isinstance(own, Range) and isinstance(space, Range):
        found = np.arange(own.size) + (own.start - space.start)
        return np.where((found >= 0) & (found < space.size), found, -1)
    return match(spelt_for(own, space), labels_of(space))


def spelt_for(own: Space, space: Space) -> Sequence[str]:
    """The labels of `own`, with parts that both spaces name put as `space` puts them."""
    mine, theirs = _part_names(own), _part_names(space)
    if len(mine) < 2 or sorted(mine) != sorted(theirs):
        return labels_of(own)
    order = [mine.index(name) for name in theirs]
    prefixes = [f"{name}=" if isinstance(space, Record) else "" for name in theirs]

    def respell(label: str) -> str:
        parts = label[1:-1].split(", ")
        if len(parts) != len(order):
            return label
        if isinstance(own, Record):
            parts = [part.partition("=")[2] for part in parts]
        return label_of([prefix + parts[i] for prefix, i in zip(prefixes, order, strict=True)])

    return list(map(respell, labels_of(own)))


def match(wanted: Sequence[str], known: Sequence[str]) -> Ints:
    """Find each label as it is, or else in another spelling that fits one label only."""
    found = _find(wanted, known)
    missing = np.flatnonzero(found < 0)
    if len(missing):
        keys = list(map(spelling_key, known))
        loose = _find([spelling_key(wanted[index]) for index in missing.tolist()], keys)
        alone = np.bincount(_find(keys, keys), minlength=len(keys)) == 1
        found[missing] = np.where((loose >= 0) & alone[loose], loose, -1)
        # "a" and "A" are two elements on their own side, so they cannot share a place.
        claims = np.bincount(found[found >= 0], minlength=len(known))
        found[missing[claims[found[missing]] > 1]] = -1
    return found


def spelling_key(label: str) -> str:
    """A label without its case, spacing, brackets and the way its numbers are written."""
    text = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    text = _UNSEEN.sub("", text).removesuffix(".")
    bare = _WRAPPING.sub("", text)
    parts = [_TRUTH.get(part, part) for part in re.split(r"[\s,;_|]+", bare.strip(", "))]
    if all(map(_NUMBER.fullmatch, parts)):
        return ",".join(str(float(part) + 0.0) for part in parts)
    if text.startswith(("(", "[", "{")):
        return ",".join(map(label_of, re.sub(r": ", "=", bare).split(",")))
    return text


def misspelling(new: Sequence[str], known: Sequence[str]) -> tuple[str, str] | None:
    """The first new label that is one slip of the hand from a known one, and that one."""
    if not new:
        return None
    import difflib

    stems = {_VARIANT.sub("", label).casefold(): label for label in known}
    for label in new:
        stem = _VARIANT.sub("", label).casefold()
        for close in () if stem in stems else difflib.get_close_matches(stem, stems, cutoff=0.8):
            blocks = difflib.SequenceMatcher(None, stem, close).get_matching_blocks()
            # Two letters are enough to turn "increase" into "decrease".
            if sum(block.size for block in blocks) + 1 >= max(len(stem), len(close)):
                return label, stems[close]
    return None


def _part_names(space: Space) -> list[str]:
    if isinstance(space, Record):
        return [key.casefold() for key in sorted(space.keys, key=lambda key: f"{key}=")]
    return [name.casefold() for name in space.columns] if isinstance(space, Labels) else []


def _find(wanted: Sequence[str], known: Sequence[str]) -> Ints:
    position = {label: index for index, label in enumerate(known)}
    return np.array([position.get(label, -1) for label in wanted], dtype=np.int64)
