"""An evaluation as sentences and tables, for the terminal and for the page."""

from collections.abc import Callable, Iterator

from anyjev_cluster.reports.tables import table
from anyjev_core.evaluation import Evaluation, Figures, Rung

IN_SAMPLE = "The profile was calibrated on some of these states, so the figures as served flatter it."

Table = tuple[list[str], list[list[str]]]


def summary(evaluation: Evaluation) -> Iterator[str]:
    total = evaluation.rotations_total
    yield f"{evaluation.states} states, {evaluation.labelled} with labels; a full read is {total} rotations."
    if evaluation.in_sample:
        yield IN_SAMPLE
    if evaluation.cross_fitted:
        yield "The steps show what calibrating would give: each state is answered by a profile fitted on the others."
    if evaluation.accepted is not None:
        wrong = "" if evaluation.accepted_error is None else f", and {evaluation.accepted_error:.1%} of those are wrong"
        yield f"The gate accepts {evaluation.accepted:.1%} of the answers{wrong}."
    if evaluation.missed is not None:
        yield f"The miss gate misses {evaluation.missed:.1%} of the true yeses."
    if evaluation.false_alarms is not None:
        yield f"The miss gate flags {evaluation.false_alarms:.1%} of the true noes."


def ladder(evaluation: Evaluation) -> Table:
    def interval(figures: Figures) -> str | None:
        return "{:.3f} to {:.3f}".format(*figures.intervals["accuracy"]) if figures.intervals else None

    def gain(figures: Figures) -> str | None:
        changes = figures.change_intervals if isinstance(figures, Rung) else None
        return "{:+.3f} to {:+.3f}".format(*changes["accuracy"]) if changes else None

    def number(field: str, spec: str) -> Callable[[Figures], str | None]:
        return lambda figures: None if (value := getattr(figures, field)) is None else format(value, spec)

    columns = {
        "accuracy": number("accuracy", ".3f"),
        "95% interval": interval,
        "paired gain": gain,
        "ECE": number("ece", ".3f"),
        "Brier": number("brier", ".3f"),
        "at 5% error": number("coverage_at_5_percent_error", ".0%"),
        "mass": number("answer_mass", ".2f"),
        "rotations": number("mean_rotations", ".1f"),
        "tokens": number("mean_tokens", ".0f"),
        "differs": number("disagreement", ".1%"),
        "shift": number("probability_shift", ".3f"),
        "flips": number("flips", ".1%"),
    }
    steps: dict[str, Figures] = {rung.name: rung for rung in evaluation.ladder} | {"as served": evaluation}
    shown = {name: cell for name, cell in columns.items() if any(map(cell, steps.values()))}
    return ["step", *shown], [[name, *(cell(step) or "-" for cell in shown.values())] for name, step in steps.items()]


def classes(evaluation: Evaluation) -> Table:
    def share(value: float | None) -> str:
        return "-" if value is None else f"{value:.2f}"

    rows = [
        [name, str(c.states), share(c.recall), share(c.precision)] for name, c in (evaluation.classes or {}).items()
    ]
    return ["option", "states", "recall", "precision"], rows


def describe_evaluation(evaluation: Evaluation) -> Iterator[str]:
    yield from summary(evaluation)
    yield ""
    yield from table(*ladder(evaluation))
    if evaluation.classes:
        yield ""
        yield from table(*classes(evaluation))
