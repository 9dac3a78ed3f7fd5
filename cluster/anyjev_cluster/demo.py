"""`make demo`: start a cluster, ask one question of each kind, print the answers and stop."""

import sys
import tempfile
from pathlib import Path

from anyjev_cluster import Client
from anyjev_cluster.launch.config import load_config
from anyjev_cluster.launch.ports import free_port
from anyjev_cluster.launch.running import running
from anyjev_core import AnyJevError, Choice, ChoiceAnswer, Noul, NoulAnswer, Question, Score

STATE = "My new kettle arrived with a cracked lid and it leaks. I am furious. I want my money back."
QUESTIONS: dict[str, Question] = {
    "team": Choice(
        instructions="Which team should handle this message?",
        criteria={"returns and refunds": None, "password help": None, "job applications": None},
    ),
    "damaged": Noul(instructions="Is the product damaged?"),
    "mood": Score(instructions="How does the customer feel?", criteria=["happy", "neutral", "angry"]),
}


def main(path: Path | None = None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        config = load_config(path, http={"port": free_port()}, store={"data_dir": folder})
        with running(config) as addresses, Client(addresses.http) as client:
            response = client.decide(STATE, QUESTIONS)
    print(f"\n{STATE}")
    for name, answer in response.answers.items():
        if isinstance(answer, NoulAnswer):
            shares = {"yes": answer.noul, "no": 1 - answer.noul}
        elif isinstance(answer, ChoiceAnswer):
            shares = answer.probabilities
        else:
            shares = {answer.legend[level]: share for level, share in answer.probabilities.items()}
        print(f"\n{QUESTIONS[name].instructions} ({answer.type})")
        for option, share in shares.items():
            print(f"  {option:22}{share:5.2f} {'#' * round(30 * share)}")


if __name__ == "__main__":
    try:
        main(*map(Path, sys.argv[1:2]))
    except AnyJevError as error:
        sys.exit(f"error: {error}")
