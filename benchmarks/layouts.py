"""The speed of full reads in each prompt layout, over HTTP. `calibrate --search-layouts` measures their accuracy.

python -m benchmarks.layouts TASK
"""

from typing import get_args

from anyjev_core.identity import Layout
from benchmarks.common import add_task_and_model, model_settings, parser_of, percentiles, question_of, report, states_of
from benchmarks.serving import local_cluster


def main():
    parser = parser_of(__doc__)
    add_task_and_model(parser)
    parser.add_argument("--states", type=int, default=16)
    parser.add_argument("--callers", type=int, default=8)
    parser.add_argument("--layouts", nargs="+", choices=get_args(Layout), default=get_args(Layout))
    args = parser.parse_args()
    model, questions = model_settings(args), {"q": question_of(args.task)}
    requests = [(state, questions) for state in states_of(args.task, "test", args.states)]
    with local_cluster() as cluster:
        first = cluster.states_file(states_of(args.task, "train", 1))
        for layout in args.layouts:
            with cluster.application(model, learning={"enabled": False}):
                # This publishes the layout, and caches what all requests share.
                cluster.command("calibrate", "--questions", args.task / "questions.json", first, "--layout", layout)
                before = cluster.total("tokens")
                seconds, _, latencies = cluster.ask_all(requests, args.callers)
                tokens = (cluster.total("tokens") - before) / len(requests)
            figures = {"decisions/s": len(requests) / seconds, **percentiles(latencies), "tokens": tokens}
            report(layout, figures | {"tokens of the first decision": before})


if __name__ == "__main__":
    main()
