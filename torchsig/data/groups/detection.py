"""Stepwise selection of the candidates that are groups, each tested against the groups that were selected before."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from torchsig.data.groups.appearance import embed_features
from torchsig.data.groups.candidates import (
    MISSING_CODE,
    PATTERN_SOURCE_PREFIX,
    RUNS_SOURCE,
    Candidate,
    GroupSearch,
    format_source_options,
)
from torchsig.data.groups.neighbor_test import NeighborAgreement, NeighborTest, measure_held_out_recall
from torchsig.data.groups.partitions import (
    compute_class_agreement,
    compute_largest_group_fractions,
    count_class_groups,
    count_groups,
    merge_partitions,
)
from torchsig.data.groups.patterns import list_name_candidates
from torchsig.data.groups.runs import RUN_WINDOWS, sort_files
from torchsig.data.notes import format_truncated_list
from torchsig.option_names import format_option
from torchsig.types import Array

# The probability that any irrelevant candidate of a data set is significant, by Bonferroni's correction.
SIGNIFICANCE_LEVEL = 0.005
MIN_EXCESS = 0.1
# Above this class agreement a candidate is nested in the classes, so recognizing its value reveals the label.
NESTED_AGREEMENT = 0.6
# Any other candidate needs this odds ratio, since age or body site also predict neighbors weakly.
MIN_ODDS_RATIO = 7
# The odds ratio of a small window cannot exceed the number of runs in a class. This limit applies if no ids are known.
MIN_RUN_ODDS_RATIO = 3
# With fewer groups than this, in total or in the average class, a candidate may be a subtype or a site.
MIN_GROUP_COUNT = 10
MIN_GROUPS_PER_CLASS = 3
# A candidate with fewer values is an attribute. The second limit applies across classes if groups are known.
MIN_ID_COUNT = 3
MIN_COARSER_ID_COUNT = 5
# Runs cannot inflate a score if the nearest image outside a run has the same class at this rate.
MIN_HELD_OUT_RECALL = 0.9
# If one run has this fraction of every class, the classes drift without boundaries.
MAX_RUN_FRACTION = 0.7
# With a predefined split, groups may remove at most this fraction of a class's training images without a question.
MAX_REMOVED_FRACTION = 0.5


class ScannedImages(NamedTuple):
    """The inputs of the detection, with one element for each image.

    Attributes:
        names: The paths below the root.
        features: The result of ``compute_appearance_features``.
        labels: The class indices.
        id_groups: The group indices under the declared ids.
        duplicate_groups: The group indices under the duplicates.
        is_training: Whether the image is in the training split, if a split is predefined.
        has_single_surfaces: Whether each class is part of one surface, whose consecutive tiles are always similar.
    """

    names: Sequence[str]
    features: Array
    labels: Array
    id_groups: Array
    duplicate_groups: Array
    is_training: Array | None = None
    has_single_surfaces: bool = False


class Finding(NamedTuple):
    """A ``candidate`` that predicts neighbors with ``agreement``, and the ``action`` that follows."""

    candidate: Candidate
    agreement: NeighborAgreement
    is_nested: bool
    action: Literal["group", "ask", "ignore"]


@dataclass
class Detection:
    """The ``accepted`` candidates in order, ``notes`` on the findings, and a ``question`` for the user."""

    accepted: list[Candidate] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    question: str | None = None


def detect_groups(images: ScannedImages, search: GroupSearch) -> Detection:
    """Test the columns of ``search``, the parts of the paths and the file order, until none predicts neighbors."""
    return _Detector(images, search).select_candidates()


class _Detector:
    """The state of one detection: the groups so far, and the candidates and run windows that remain to be tested."""

    def __init__(self, images: ScannedImages, search: GroupSearch) -> None:
        self.images = images
        self.is_forced = search.mode == "runs"
        self.neighbor_test = NeighborTest(embed_features(images.features, images.labels), images.labels)
        self.file_order = sort_files(images.names, images.labels)
        tests_order = self.is_forced or not images.has_single_surfaces
        candidates = [self.file_order.create_runs(self.file_order.is_consecutive, images.names)] if tests_order else []
        if not self.is_forced:
            candidates = [*search.candidates, *list_name_candidates(images.names, self.file_order), *candidates]
        self.candidates = _remove_equal_partitions(candidates)
        self.windows = list(RUN_WINDOWS) if tests_order else []
        self.max_log_p_value = math.log(SIGNIFICANCE_LEVEL / (len(self.candidates) + len(RUN_WINDOWS)))
        self.sources = list(search.declared_sources)
        self.id_groups = images.id_groups
        self.groups = merge_partitions(images.id_groups, images.duplicate_groups)

    def select_candidates(self) -> Detection:
        detection = Detection()
        while findings := sorted(self._list_findings(), key=_get_priority):
            finding = findings[0]
            description = _format_finding(finding)
            if finding.action == "ask":
                detection.question = f"{description} {self._format_choices(finding.candidate)}"
                break
            if finding.action == "ignore":
                options = format_source_options([finding.candidate.source])
                detection.notes.append(f"{description} They are not used as groups. If they are ids, pass {options}.")
                break
            options = format_source_options(self.sources)
            detection.notes.append(f"{description} They are used as groups. To ignore them, pass {options}.")
            detection.accepted.append(finding.candidate)
            self.sources.append(finding.candidate.source)
            self.candidates = [candidate for candidate in self.candidates if candidate is not finding.candidate]
            self.id_groups = merge_partitions(self.id_groups, finding.candidate.codes)
            self.groups = merge_partitions(self.groups, finding.candidate.codes)
        return detection

    def _list_findings(self) -> list[Finding]:
        """Test every remaining candidate, and the file order, against the current groups."""
        findings = []
        for candidate in self.candidates:
            agreement = self.neighbor_test.measure_ids(candidate.codes, self._get_excluded_groups(candidate))
            if self._is_significant(agreement):
                is_nested = self._is_nested(candidate.codes)
                if is_nested or agreement.has_odds_ratio(MIN_ODDS_RATIO):
                    findings.append(self._create_finding(candidate, agreement, is_nested))
        ambiguous_findings = [finding for finding in findings if finding.action != "group"]
        neighbor_test = self.neighbor_test
        if ambiguous_findings:
            # Any subdivision of a subtype, such as the first digit of a counter, predicts neighbors because of it.
            strongest = min(ambiguous_findings, key=lambda finding: finding.agreement)
            neighbor_test = neighbor_test.stratify_by(strongest.candidate.codes)
            findings = [
                finding
                for finding in findings
                if finding.action != "group"
                or finding.agreement.log_p_value <= strongest.agreement.log_p_value
                or self._is_significant(neighbor_test.measure_ids(finding.candidate.codes, self.groups))
            ]
        # Ids give exact boundaries, so boundaries are estimated from the pixels only if no id explains the order.
        if any(finding.action != "ignore" for finding in findings):
            return findings
        return findings + self._find_runs(neighbor_test)

    def _find_runs(self, neighbor_test: NeighborTest) -> list[Finding]:
        """Test the remaining windows, and return the runs of the most significant, which is not tested again."""
        positions = self.file_order.positions
        min_odds_ratio = MIN_RUN_ODDS_RATIO if set(self.sources) <= {RUNS_SOURCE} else MIN_ODDS_RATIO
        results = []
        for window in self.windows:
            agreement = neighbor_test.measure_order(positions, window, self.groups, self.images.is_training)
            if self._is_significant(agreement) and agreement.has_odds_ratio(min_odds_ratio):
                results.append((agreement, window))
        if not results:
            return []
        agreement, window = min(results)
        self.windows.remove(window)
        embedding = self.neighbor_test.embeddings[agreement.embedding_index]
        runs = self.file_order.create_runs(self.file_order.find_continuations(embedding, window), self.images.names)
        return [self._create_finding(runs, agreement, is_nested=True)]

    def _create_finding(self, candidate: Candidate, agreement: NeighborAgreement, is_nested: bool) -> Finding:
        action = self._choose_action(candidate, is_nested)
        if action == "ask" and candidate.source == RUNS_SOURCE and not self._can_runs_lower_score(candidate):
            action = "ignore"
        return Finding(candidate, agreement, is_nested, action)

    def _can_runs_lower_score(self, runs: Candidate) -> bool:
        """Return whether ``runs`` can be held out, and whether that would matter.

        Order alone is weak evidence of ids, since the tiles of a surface and generated images also vary gradually.
        """
        groups, labels = merge_partitions(self.groups, runs.codes), self.images.labels
        return bool(
            compute_largest_group_fractions(groups, labels).min() < MAX_RUN_FRACTION
            and measure_held_out_recall(self.images.features, labels, groups) < MIN_HELD_OUT_RECALL
        )

    def _get_excluded_groups(self, candidate: Candidate) -> Array:
        """Return the groups within which neighbors do not count.

        Duplicates share every attribute, so they are evidence only for ids that roughly coincide with them. The
        checkpoint needs those ids to recognize other images of the same patients.
        """
        if candidate.source == RUNS_SOURCE:
            return self.groups
        if count_groups(self.id_groups) < MIN_GROUP_COUNT and self._is_crossed(candidate):
            # A few declared values, such as the lesion numbers within each donor, would leave too few trials.
            return self.images.duplicate_groups
        groups = self.groups[candidate.codes != MISSING_CODE]
        # A counter whose values repeat only in a few copies would exclude unrelated images in `test`.
        coincides_with_groups = count_groups(groups) < 2 * len(candidate.values) <= len(groups)
        return self.id_groups if coincides_with_groups else self.groups

    def _is_significant(self, agreement: NeighborAgreement) -> bool:
        return agreement.log_p_value < self.max_log_p_value and agreement.excess >= MIN_EXCESS

    def _is_nested(self, codes: Array) -> bool:
        return compute_class_agreement(codes, self.images.labels) > NESTED_AGREEMENT

    def _choose_action(self, candidate: Candidate, is_nested: bool) -> Literal["group", "ask", "ignore"]:
        """Decide on a candidate that predicts neighbors, by the groups that it would leave."""
        has_value = candidate.codes != MISSING_CODE
        merged_groups = merge_partitions(self.groups, candidate.codes)
        group_count = count_groups(merged_groups[has_value])
        if self.is_forced or count_groups(merged_groups) == count_groups(self.groups):
            return "group"
        if self._has_enough_groups(merged_groups, has_value):
            return "ask" if self._removes_training_images(merged_groups) else "group"
        if self.images.is_training is not None:
            return "ask" if is_nested and self._removes_training_images(merged_groups) else "ignore"
        if self._is_crossed(candidate):
            # Only one of the two can be the groups. Keep the current ones, unless they resemble a view or a counter.
            are_groups_doubtful = not self._is_nested(self.id_groups) and (
                is_nested or count_groups(self.id_groups) < MIN_GROUP_COUNT
            )
            return "ask" if are_groups_doubtful and len(candidate.values) >= MIN_GROUP_COUNT else "ignore"
        if is_nested:
            return "ask" if group_count >= MIN_ID_COUNT or candidate.source == RUNS_SOURCE else "ignore"
        can_be_split = count_class_groups(merged_groups, self.images.labels).min() > 1
        min_id_count = MIN_COARSER_ID_COUNT if self.sources else MIN_ID_COUNT
        return "ask" if can_be_split and group_count >= min_id_count else "ignore"

    def _has_enough_groups(self, groups: Array, has_value: Array) -> bool:
        """Return whether ``groups`` are too many to be subtypes or sites, and leave no further class with one group."""
        class_group_counts = count_class_groups(groups, self.images.labels)
        required_counts = count_class_groups(self.groups, self.images.labels).clip(max=2)
        return bool(
            count_groups(groups[has_value]) >= MIN_GROUP_COUNT
            and class_group_counts.mean() >= MIN_GROUPS_PER_CLASS
            and (class_group_counts >= required_counts).all()
        )

    def _is_crossed(self, candidate: Candidate) -> bool:
        """Return whether the current ids connect most values of ``candidate``, as patients connect magnifications."""
        merged_groups = merge_partitions(self.id_groups, candidate.codes)
        return 2 * count_groups(merged_groups[candidate.codes != MISSING_CODE]) <= len(candidate.values)

    def _removes_training_images(self, merged_groups: Array) -> bool:
        """Return whether the held-out images of ``merged_groups`` would displace most training images of a class."""
        is_training, labels = self.images.is_training, self.images.labels
        if is_training is None:
            return False
        old_counts, new_counts = (
            np.bincount(labels, ~np.isin(groups, groups[~is_training])) for groups in (self.groups, merged_groups)
        )
        return bool((new_counts < (1 - MAX_REMOVED_FRACTION) * old_counts).any())

    def _format_choices(self, candidate: Candidate) -> str:
        retained_sources = [] if self._is_crossed(candidate) else self.sources
        use_options = format_source_options([*retained_sources, candidate.source])
        ignore_options = format_source_options(self.sources)
        if self.images.is_training is not None:
            return (
                "The predefined split divides them, which inflates the score if they are patients or specimens. Pass "
                f"{use_options} and {format_option('data.split_column', 'none')} to split by them, or "
                f"{ignore_options} to keep the predefined split."
            )
        return (
            f"If they are patients, specimens or videos, pass {use_options} to group by them. If they are subtypes or "
            f"sites, pass {ignore_options}."
        )


def _remove_equal_partitions(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Retain the first of the candidates that have the same siblings."""
    candidate_by_partition: dict[bytes, Candidate] = {}
    for candidate in candidates:
        indices = np.arange(len(candidate.codes), dtype=np.int32)
        last_indices = np.zeros(len(candidate.values) + 1, np.int32)
        last_indices[candidate.codes] = indices
        representatives = np.where(candidate.codes == MISSING_CODE, indices, last_indices[candidate.codes])
        candidate_by_partition.setdefault(representatives.tobytes(), candidate)
    return list(candidate_by_partition.values())


def _get_priority(finding: Finding) -> tuple[float, ...]:
    """Return a sort key.

    Groups precede questions, since a patient id often explains a subtype or a site. Ids precede runs, which a
    checkpoint cannot keep. Candidates within classes precede the others, since only they can reveal a label.
    """
    return (
        ("group", "ask", "ignore").index(finding.action),
        finding.candidate.source == RUNS_SOURCE,
        not finding.is_nested,
        finding.agreement.log_p_value,
        -len(finding.candidate.values),
    )


def _format_finding(finding: Finding) -> str:
    candidate, agreement = finding.candidate, finding.agreement
    subject = candidate.source if candidate.source == RUNS_SOURCE else f"values of {candidate.source}"
    if candidate.source.startswith(PATTERN_SOURCE_PREFIX):
        subject = "values in the image paths"
    return (
        f"The {len(candidate.values):,} {subject} ({format_truncated_list(candidate.values, limit=3)}) predict an "
        f"image's nearest neighbor in {agreement.rate:.0%} of cases, where chance is {agreement.chance_rate:.0%}."
    )
