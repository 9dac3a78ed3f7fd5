"""What sampled labels show about the answers as they are served."""

from collections.abc import Iterable, Sequence

import numpy as np

from anyjev_core.answers import Record
from anyjev_core.drift import ALARM, NO_SUMS, evidence, weigh
from anyjev_core.labels import Note, gates_name
from anyjev_core.profile import Profile
from anyjev_core.profile_parts import Aims, LabelFit

Drawn = tuple[Note, int]
"""A label, and how often its state was drawn at random."""

_LATEST = 1000
_MOST_DRAWS = 50


class Live(Record):
    """On the latest sampled labels, by rows. Each counts as it was answered when it came."""

    labels: int
    accuracy: float
    accepted: int
    accepted_error: float | None


def live_figures(drawn: Sequence[Drawn]) -> Live | None:
    rows = [(n, n * (note.choice != note.label), bool(note.accept)) for note, n in drawn if note.choice is not None]
    if not rows:
        return None
    counts, wrong, passed = np.array(rows[-_LATEST:]).T
    accepted = int(counts @ passed)
    return Live(
        labels=counts.sum(),
        accuracy=1 - wrong.sum() / counts.sum(),
        accepted=accepted,
        accepted_error=wrong @ passed / accepted if accepted else None,
    )


def aims_of(profile: Profile) -> Aims | None:
    """Also of a profile from a release that kept only the gates themselves."""
    fit = profile.served_fit
    if profile.aims or not (fit and (gate := fit.error_gate or fit.miss_gate)):
        return profile.aims
    error, miss = fit.error_gate, fit.miss_gate
    return Aims(max_error=error and error.max_error, max_miss=miss and miss.max_miss, delta=gate.delta)


def without_refuted(profile: Profile, drawn: Sequence[Drawn]) -> Profile | None:
    """The profile without a gate that these labels refute, by the test that audits use. None if they refute none."""
    name, fit = gates_name(profile), profile.reference.label_fit or profile.served_fit
    own = [(note, count) for note, count in drawn if note.gates == name]
    errors = [(note.choice != note.label, count) for note, count in own if note.accept]
    misses = [(not note.flag, count) for note, count in own if note.label == 1]
    if fit and fit.error_gate and _refute(errors, fit.error_gate.max_error):
        gate, cases, what = "error_gate", errors, "the gate: {} of {} accepted answers were wrong"
    elif fit and fit.miss_gate and _refute(misses, fit.miss_gate.max_miss):
        gate, cases, what = "miss_gate", misses, "the miss gate: it missed {} of {} true yeses"
    else:
        return None

    def without(fit: LabelFit) -> LabelFit:
        return fit.but(**{gate: None})

    rungs = [rung.but(label_fit=without(rung.label_fit)) for rung in profile.shortcut.rungs] if profile.shortcut else []
    changed = profile.with_fits(profile.reference.label_fit and without(profile.reference.label_fit), rungs)
    change = "suspended " + what.format(sum(n for bad, n in cases if bad), sum(n for _, n in cases))
    return changed.but(aims=aims_of(profile), published_by="feedback", change=change)


def _refute(cases: Iterable[tuple[bool, int]], rate: float) -> bool:
    by_rows = by_states = NO_SUMS
    for bad, count in cases:
        by_states = weigh(by_states, bad, rate)
        for _ in range(min(count, _MOST_DRAWS)):
            by_rows = weigh(by_rows, bad, rate)
    return max(evidence(by_rows), evidence(by_states)) >= ALARM
