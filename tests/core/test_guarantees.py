"""Seeded simulations that repeat each procedure many times, against a population large enough to be the truth."""

from dataclasses import replace

import numpy as np
import pytest
from support.synthetic import simulated_trace

from anyjev_core.calibration import Goals, calibrate, fit, split
from anyjev_core.certificate import THRESHOLDS, sweep, trials_needed, upper_bound
from anyjev_core.drift import ALARM, weigh
from anyjev_core.evaluation import as_served, figures_of
from anyjev_core.learning import Course
from anyjev_core.stages import walk

RUNS = 300
AT_MOST_ABOUT_DELTA = 0.05 + 2 * (0.05 * 0.95 / RUNS) ** 0.5


def draws(population, states, runs=RUNS):
    """Independent samples, in which a row that comes twice counts as two states."""
    rng = np.random.default_rng(1)
    for _ in range(runs):
        sample = population.rows(rng.integers(len(population), size=states))
        yield replace(sample, state_digests=rng.integers(2**62, size=states).astype(str))


def true_disagreement(population, profile):
    stopped, full = (plan.replay(population.readings)[0] for plan in (profile.plan(), profile.fixed_plan()))
    return np.mean(stopped.argmax(axis=-1) != full.argmax(axis=-1))


def test_the_certificate_holds_where_the_samples_own_error_rate_does_not():
    population, goals = simulated_trace(6000, options=5, signal=1.5, labelled=0), Goals(epsilon=0.05)
    certified, naive, rotations = [], [], []
    for sample in draws(population, 400):
        calibration = calibrate(sample, goals)
        profile, certifying = calibration.profile, calibration.parts.certifying
        certified.append(true_disagreement(population, profile) > goals.epsilon)
        rotations.append(profile.certificate.mean_rotations)
        errors, _ = sweep(walk(profile.plan().stages, certifying.readings))
        by_eye = THRESHOLDS[errors <= goals.epsilon * len(certifying)].min()
        naive.append(true_disagreement(population, profile.model_copy(update={"threshold": by_eye})) > goals.epsilon)
    assert np.mean(certified) <= AT_MOST_ABOUT_DELTA
    assert np.mean(naive) > 0.3
    assert np.mean(rotations) < 4


def test_all_looks_of_a_learning_run_together_keep_the_promise():
    population = simulated_trace(6000, options=4, signal=1.5, labelled=0)
    course, broken, first, last = Course("shrinking", "auto", 0.05, 0.05, looks=3), [], [], []
    for sample in draws(population, 3600, runs=150):
        profile, thresholds = None, []
        while wanted := course.next_samples(profile):
            profile = course.advance(profile, sample.rows(np.array(wanted)))
            thresholds.append(profile.threshold)
        assert thresholds[0] is None
        assert thresholds[1:] == sorted(thresholds[1:], reverse=True)
        broken.append(true_disagreement(population, profile) > 0.05)
        first.append(thresholds[1])
        last.append(thresholds[-1])
    assert np.mean(broken) <= AT_MOST_ABOUT_DELTA
    assert np.mean(last) < np.mean(first)


def test_the_error_gate_keeps_its_promise():
    population, goals = simulated_trace(8000, options=4, signal=1.8), Goals(prior_strength=0.0, max_error=0.2)
    broken, accepted = [], []
    for sample in draws(population, 800, runs=RUNS):
        profile = calibrate(sample, goals).profile
        if profile.label_fit.error_gate:
            served = as_served(population, profile).probabilities
            passes = served.max(axis=-1) >= profile.label_fit.error_gate.threshold
            broken.append(np.mean(served.argmax(axis=-1)[passes] != population.labels[passes]) > 0.2)
            accepted.append(passes.mean())
    assert sum(broken) / RUNS <= AT_MOST_ABOUT_DELTA
    assert len(accepted) > RUNS / 2
    assert 0.2 < np.mean(accepted) < 0.9


def test_the_miss_gate_keeps_its_promise_at_99_to_1():
    population = simulated_trace(300_000, signal=2.5, yes_share=0.01)
    yeses = population.rows(np.flatnonzero(population.labels == 1))
    broken, alarms = [], []
    for sample in draws(population, 6000, runs=RUNS):
        profile = calibrate(sample, Goals(prior_strength=0.0, max_miss=0.1)).profile
        gate = profile.label_fit.miss_gate
        broken.append(np.mean(as_served(yeses, profile).probabilities[:, 1] < gate.threshold) > 0.1)
        alarms.append(gate.false_alarm_rate)
    assert np.mean(broken) <= AT_MOST_ABOUT_DELTA
    assert np.mean(alarms) < 0.3


def audits_until_alarm(disagreements, evidence=0.0):
    for count, disagreed in enumerate(disagreements.tolist(), 1):
        if (evidence := weigh(evidence, disagreed, 0.01)) >= ALARM:
            return count, evidence
    return np.inf, evidence


@pytest.mark.parametrize("steady", [0, 5000])
def test_a_shift_to_ten_percent_is_caught_within_150_audits(steady):
    rng, delays = np.random.default_rng(0), []
    for _ in range(1000):
        false_alarm, evidence = audits_until_alarm(rng.random(steady) < 0.005)
        if false_alarm == np.inf:
            delays.append(audits_until_alarm(rng.random(1000) < 0.10, evidence)[0])
    assert len(delays) > 950
    assert np.mean(np.array(delays) <= 150) >= 0.95


def test_traffic_at_epsilon_seldom_revokes():
    rng = np.random.default_rng(0)
    assert np.mean([audits_until_alarm(rng.random(1000) < 0.01)[0] < np.inf for _ in range(1000)]) <= 0.05


def test_a_certificate_needs_299_states_beyond_the_fitting_part():
    assert trials_needed(0.01, 0.05) == 299
    assert upper_bound(0, 299, 0.05) <= 0.01 < upper_bound(0, 298, 0.05)
    assert calibrate(simulated_trace(398, labelled=0), Goals()).profile.certificate is None
    assert calibrate(simulated_trace(399, labelled=0), Goals()).profile.certificate.states == 299


def test_repeated_states_earn_no_certificate_and_every_rotation_is_read():
    repeats = simulated_trace(10).rows(np.arange(1000) % 10)
    profile = calibrate(repeats, Goals()).profile
    assert profile.certificate is None
    assert figures_of(repeats, as_served(repeats, profile)).mean_rotations == 8


@pytest.mark.parametrize("labelled", [0, 300, 1500])
def test_no_state_that_tests_a_promise_helped_to_fit_it(labelled):
    parts = split(simulated_trace(1500, labelled=labelled), Goals(max_error=0.1))
    names = ("fitting", "tuning", "certifying", "gating", "not_gating")
    fitting, tuning, certifying, gating, others = (set(getattr(parts, name).state_digests) for name in names)
    assert len(certifying) >= 299
    assert len(gating) == labelled // 2
    assert not certifying & (fitting | tuning)
    assert not gating & others
    assert fitting | tuning | certifying <= others


def test_a_noul_never_stops_early_and_gets_no_automatic_prior():
    trace = simulated_trace(1000, yes_share=0.3, labelled=0)
    profile = calibrate(trace, Goals()).profile
    assert (profile.threshold, profile.alpha, fit(trace, prior_strength=0.5).alpha) == (None, 0, 0.5)
