"""What a calibration found, and what it would take to get what it could not."""

from collections.abc import Iterator, Sequence

from anyjev_cluster.reports.tables import table
from anyjev_core.calibration import FIT_STATES, Calibration, Goals
from anyjev_core.certificate import Certificate
from anyjev_core.layouts import Candidate
from anyjev_core.messages import ProfileEntry
from anyjev_core.temperature import TEMPERATURE_LABELS

Quotes = dict[float, Certificate | None]

_ALPHA_SOURCES = {"auto": "automatic", "fixed": "as given", "labels": "chosen on labels"}


def describe_calibration(calibration: Calibration, goals: Goals, quotes: Quotes) -> Iterator[str]:
    profile, parts = calibration.profile, calibration.parts
    labels = int(parts.not_gating.labelled.sum())
    yield f"{len(parts.not_gating) + len(parts.gating)} distinct states, {labels + len(parts.gating)} with labels."
    source = _ALPHA_SOURCES[profile.alpha_source]
    yield f"Prior: from {len(parts.fitting)} states, with exponent {profile.alpha:.2f} ({source})."
    if len(parts.fitting) < FIT_STATES:
        yield f"  A sound prior needs {FIT_STATES} states."
    if profile.question.type == "choice":
        yield from _stopping(calibration, goals, quotes)
    if profile.label_fit and profile.label_fit.temperature:
        yield f"Temperature: {profile.temperature:.2f}, from {labels} labels."
    else:
        yield f"Temperature: none. It needs {TEMPERATURE_LABELS} labels, and has {labels}."
    if goals.max_error:
        yield _error_gate(calibration, goals, goals.max_error)
    if goals.max_miss:
        yield _miss_gate(calibration, goals, goals.max_miss)


def _stopping(calibration: Calibration, goals: Goals, quotes: Quotes) -> Iterator[str]:
    profile, parts = calibration.profile, calibration.parts
    total = len(profile.rotations)

    def shortfall(epsilon: float) -> str:
        missing = FIT_STATES + goals.trials_needed(epsilon) - len(parts.fitting) - len(parts.certifying)
        if missing > 0:
            have = len(parts.not_gating) + len(parts.gating)
            return f"needs {have + missing * (2 if len(parts.gating) else 1)} distinct states"
        return "no threshold passed"

    if certificate := profile.certificate:
        yield (
            f"Early stopping: certified on {certificate.states} states. With {1 - certificate.delta:.0%} confidence, "
            f"it differs from the full read on at most {_percent(certificate.epsilon)} of states like these, and "
            f"reads {certificate.mean_rotations:.1f} of {total} rotations."
        )
    else:
        yield f"Early stopping: no certificate ({shortfall(goals.epsilon)}), so all {total} rotations are read."
    for epsilon, quote in quotes.items():
        yield f"  --epsilon {epsilon}: {f'{quote.mean_rotations:.1f} rotations' if quote else shortfall(epsilon)}"


def _error_gate(calibration: Calibration, goals: Goals, max_error: float) -> str:
    fit, sample = calibration.profile.label_fit, len(calibration.parts.gating)
    if fit and (gate := fit.error_gate):
        return (
            f"Gate: accepts from probability {gate.threshold:.3f}, which was {gate.accepted / gate.states:.0%} of "
            f"{gate.states} states. With {1 - gate.delta:.0%} confidence, at most {_percent(max_error)} of accepted "
            "answers are wrong."
        )
    return (
        f"Gate: NOT certified, so `accept` will be null. It is tested on half of the labels ({sample}), and needs at "
        f"least {goals.trials_needed(max_error)} accepted answers without an error, or more with some. Give more "
        "labels or a higher --max-error."
    )


def _miss_gate(calibration: Calibration, goals: Goals, max_miss: float) -> str:
    fit, parts = calibration.profile.label_fit, calibration.parts
    if fit and (gate := fit.miss_gate):
        alarms = "unknown, with no true no" if gate.false_alarm_rate is None else f"{gate.false_alarm_rate:.1%}"
        return (
            f"Miss gate: flags from probability {gate.threshold:.4g}. With {1 - gate.delta:.0%} confidence, it misses "
            f"at most {_percent(max_miss)} of true yeses. Its false-alarm rate here is {alarms}."
        )
    yeses = sum(int((part.labels == 1).sum()) for part in (parts.not_gating, parts.gating))
    needed = goals.trials_needed(max_miss)
    return f"Miss gate: NOT certified, so `flag` will be null. It needs {needed} true yeses, and has {yeses}."


def describe_layouts(candidates: Sequence[Candidate], chosen: Candidate, margin: float) -> Iterator[str]:
    def verdict(candidate: Candidate) -> str:
        return "chosen" if candidate is chosen else "costs more" if candidate.good_enough else "rejected"

    rows = (
        [c.layout, f"{c.tokens:.0f}", f"{c.accuracy:.3f}", f"{c.worst_change:+.3f}", verdict(c)] for c in candidates
    )
    yield from table(["layout", "tokens", "accuracy", "change at worst", ""], rows)
    yield f"A layout is rejected unless the labels show that it loses less than {margin} of accuracy."


def describe_publication(entry: ProfileEntry) -> str:
    unused = " The cluster's model or settings differ, so it does not apply as it is." if entry.served is False else ""
    return f"Published version {entry.version} of {entry.key}.{unused}"


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"
