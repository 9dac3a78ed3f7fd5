"""Watches a certificate's audits for a rise in disagreement: Page's CUSUM (Biometrika 41, 1954)."""

import math

ALARM = 7.5
"""Evidence at which the certificate is revoked. At ε = 1%, it takes four disagreements close together."""

_ODDS_RATIO = 11  # The shift that it is tuned for: from 1% to 10%.


def weigh(evidence: float, disagreed: bool, epsilon: float) -> float:
    """Add one audit's log-likelihood ratio. An alarm stays raised.

    Evidence never falls below zero, so a long good record buys no credit against a later shift.
    """
    if evidence >= ALARM:
        return evidence
    return max(0.0, evidence + disagreed * math.log(_ODDS_RATIO) - math.log1p((_ODDS_RATIO - 1) * epsilon))
