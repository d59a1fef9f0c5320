"""The user's samples as the user counts them, with their names and their labels."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress

from epaudit.backends import Run, read_values
from epaudit.backends.values import shapes_in
from epaudit.base import EpauditError, counted, listed, replace
from epaudit.inputs.configs import Configs
from epaudit.inputs.labels import folder_of, labels_for, names_folders
from epaudit.inputs.rows import Origin, Row
from epaudit.judge.answers.classes import (
    Classifier,
    classifier_of,
    with_names,
    with_threshold,
    without_other_heads,
)
from epaudit.options import Options
from epaudit.records import Record

_MOST_UNASKED = 100_000  # rows of arrays, which are each kept by name


class Dataset(Record, frozen=True, kw_only=True):
    """A baseline keeps it. Each label is one of the classifier's answers."""

    calls: tuple[tuple[Row, ...], ...]  # of each sample of the case. Any further rows only fill it
    classifier: Classifier | None = None
    is_of_tables: bool = False
    is_asked: bool = False  # the user has named the labels, which were not just found
    max_drop: float | None = None  # the user's
    warnings: tuple[str, ...] = ()

    @property
    def rows(self) -> list[Row]:
        """In the user's order."""
        return sorted(itertools.chain(*self.calls), key=lambda row: row.number)

    @property
    def labelled(self) -> int:
        return sum(bool(row.label) for rows in self.calls for row in rows)

    @property
    def counts_rows(self) -> bool:
        """Whether reports count those as the samples. If not, a file of arrays is one."""
        return self.is_of_tables or bool(self.labelled)

    @property
    def is_batched(self) -> bool:
        return self.counts_rows and any(rows[1:] for rows in self.calls)

    def of(self, sample: int) -> tuple[Row, ...]:
        """None for one that epaudit has added."""
        return self.calls[sample] if sample < len(self.calls) else ()

    def with_labels(self, labels: Sequence[str]) -> "Dataset":
        calls = (tuple(replace(r, label=labels[r.number]) for r in rows) for rows in self.calls)
        return replace(self, calls=tuple(calls))


def dataset_of(
    answers: Run, origins: Sequence[Origin], configs: Configs, options: Options
) -> Dataset | None:
    """None where each call is one sample, and nothing is classified."""
    is_asked, are_tables = options.labels is not None, all(origin.rows for origin in origins)
    classifier = _classifier(answers, configs, is_asked) if options.has_inputs else None
    counts = _counts(answers, classifier) if classifier else []
    if not (classifier and _are_samples(counts, answers, origins, is_asked)):
        if is_asked:
            raise EpauditError(
                "--labels is for a model that gives each sample one class, and "
                f"{listed(slot.name for slot in answers.gives)} does not; leave it out, and use "
                "--metric for another task"
            )
        calls = _numbered(origins, [1] * len(origins))
        return Dataset(calls=tuple(calls), is_of_tables=True) if are_tables else None
    dataset = Dataset(
        calls=tuple(_numbered(origins, counts)),
        classifier=classifier,
        is_of_tables=are_tables,
        is_asked=is_asked,
        max_drop=options.max_drop,
    )
    return _as_given(dataset, options) if is_asked else _by_folders(dataset)


def _classifier(answers: Run, configs: Configs, is_asked: bool) -> Classifier | None:
    if not (classifier := classifier_of(answers, is_asked)):
        return None
    for refined in (with_threshold, without_other_heads):
        outputs = map(read_values, answers.outputs, itertools.repeat(classifier.outputs))
        classifier = refined(classifier, outputs)
    with nullcontext() if is_asked else suppress(EpauditError):  # config.json may be another's
        return with_names(classifier, configs)
    return classifier


def _counts(answers: Run, classifier: Classifier) -> list[int]:
    return [len(classifier.answers(read_values(f, classifier.outputs))) for f in answers.outputs]


def _are_samples(
    counts: Sequence[int], answers: Run, origins: Sequence[Origin], is_asked: bool
) -> bool:
    """Whether each call's answers are for its batch, and not for boxes that it has found."""
    for count, call, origin in zip(counts, answers.workload.calls, origins, strict=True):
        heights = {1, *(shape[0] for shape in shapes_in(call.inputs).values() if shape)}
        if count not in heights or count < max(1, len(origin.rows)):
            return False
    return is_asked or bool(origins[0].rows) or sum(counts) <= _MOST_UNASKED


def check_labels(options: Options) -> None:
    """What can be refused before any work."""
    if options.labels is not None and not options.has_inputs:
        raise EpauditError("--labels needs the samples that they belong to; give those as --inputs")
    if options.labels is not None and any(sizes[1:] for sizes in options.dims.values()):
        raise EpauditError("a sweep would count each label several times; give --dim one size")


def check_max_drop(dataset: Dataset | None, options: Options) -> None:
    """A limit that nothing is held to must not seem to be met."""
    if options.max_drop and not (dataset and dataset.labelled):
        raise EpauditError("--max-drop needs the right answers; give them with --labels")


def _numbered(origins: Sequence[Origin], counts: Sequence[int]) -> Iterator[tuple[Row, ...]]:
    """The rows of each call. A file of arrays has as many as the model gives answers for."""
    done = 0
    for origin, count in zip(origins, counts, strict=True):
        count, start = 1 if origin.is_single else count, done - origin.before
        if origin.labels and len(origin.labels) != count:
            raise EpauditError(
                f"{origin.place or 'a dict'} has {counted(len(origin.labels), 'label')} for "
                f"{counted(count, 'sample')}; give one for each"
            )
        rows = origin.rows or tuple(
            Row(n, f"{origin.place}[{n}]" if origin.place and count > 1 else origin.place, label)
            for n, label in enumerate(origin.labels or [""] * count)
        )
        yield tuple(replace(row, number=start + row.number) for row in rows)
        done += len(rows)


def _by_folders(dataset: Dataset) -> Dataset:
    """Unasked, folders are only taken for labels where each has the name of a class."""
    if not (classifier := dataset.classifier):
        return dataset
    folders = list(map(folder_of, dataset.rows))
    found = classifier.matched(folders)
    if len(found) < 2 or found.keys() != set(folders):
        return dataset
    return dataset.with_labels([found[folder] for folder in folders])


def _as_given(dataset: Dataset, options: Options) -> Dataset:
    classifier, rows, warnings = dataset.classifier, dataset.rows, []
    assert classifier
    labels = labels_for(rows, options)
    found, kinds = classifier.matched(labels), sorted(set(labels) - {""})
    is_unnamed = not (found or classifier.names) and len(kinds) == len(classifier.classes)
    if is_unnamed and names_folders(options):
        found = dict(zip(kinds, classifier.classes, strict=True))
        classifier = replace(classifier, names={answer: name for name, answer in found.items()})
        warnings.append("the model does not name its classes, so the folders count from A to Z")
    for row, label in zip(rows, labels, strict=True):
        if label and label not in found:
            other = ". For a regressor, use --metric" * (classifier.threshold is not None)
            known = listed(map(classifier.name_of, classifier.classes or ("0", "1")))
            raise EpauditError(
                f"--labels: {label[:40]!r}, of sample {row.number} ({row.name[:40]}), is none of "
                f"the model's classes, which are {known}; give those or their numbers from 0, or "
                "name the classes as id2label in a config.json beside the model" + other
            )
    if not kinds:
        raise EpauditError("--labels gives no sample a label; check the file, or the folders")
    if missing := labels.count(""):
        warnings.append(f"the accuracy leaves out {counted(missing, 'sample')} without a label")
    labelled = dataset.with_labels([found.get(label, "") for label in labels])
    return replace(labelled, classifier=classifier, warnings=tuple(warnings))
