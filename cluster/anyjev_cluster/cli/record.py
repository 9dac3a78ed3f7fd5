"""`anyjev-cluster record`"""

from argparse import Namespace

from anyjev_cluster.cli.sources import given_examples
from anyjev_cluster.clients.admin import Admin
from anyjev_cluster.files.text import check_output, replacing
from anyjev_cluster.jobs.journal import Journal
from anyjev_cluster.jobs.recording import Recorder
from anyjev_cluster.terminal import say


async def run(args: Namespace) -> None:
    question, examples = given_examples(args)
    check_output(args.output, args.states, args.questions)
    journal = Journal(args.output.with_name(f"{args.output.name}.resume"))
    async with Admin(args.url) as admin:
        trace = await Recorder(admin, args.model, question, journal).record(examples, args.layout, args.flips)
    with replacing(args.output) as file:
        trace.save(file)
    journal.remove()
    say(f"Wrote {len(trace)} states of {len(trace.rotations)} rotations to {args.output}.")
