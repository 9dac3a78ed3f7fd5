"""Routes each ticket to a team, and leaves the doubtful ones to a person. The sample rows are model-labelled."""

import csv
from pathlib import Path

from anyjev_cluster import Client
from anyjev_core import Choice

TEAM = Choice(
    instructions="Which team should handle this message?",
    criteria={
        "billing": "Charges, invoices and refunds",
        "delivery": "Late, lost or damaged parcels",
        "login": "Passwords and locked accounts",
    },
)
# A guess. `calibrate --max-error` replaces it with a threshold that carries a promise; see guard.py.
SURE_ENOUGH = 0.6

with (Path(__file__).parent / "tickets" / "tickets.csv").open(encoding="utf-8", newline="") as file:
    tickets = [row["state"] for row in csv.DictReader(file)]

with Client() as client:
    for ticket, response in zip(tickets, client.decide_many(tickets, {"team": TEAM}), strict=True):
        answer = response.choices["team"]
        probability = answer.probabilities[answer.choice]
        print(f"{answer.choice if probability >= SURE_ENOUGH else 'a person':9} {probability:.2f}  {ticket}")
