"""`anyjev-cluster eval`"""

from argparse import Namespace

from anyjev_cluster.cli.sources import given_examples, given_journal, given_trace
from anyjev_cluster.clients.admin import Admin
from anyjev_cluster.files.profiles import read_profile
from anyjev_cluster.files.text import check_output, replacing
from anyjev_cluster.jobs.journal import Journal
from anyjev_cluster.jobs.recording import Recorder
from anyjev_cluster.reports.evaluation import IN_SAMPLE, describe_evaluation
from anyjev_cluster.reports.page import evaluation_page
from anyjev_cluster.terminal import say, show
from anyjev_core.errors import FormatError
from anyjev_core.evaluation import evaluate
from anyjev_core.profile import Profile
from anyjev_core.trace import Trace


async def run(args: Namespace) -> None:
    if args.html:
        check_output(args.html, args.states, args.questions, args.trace, args.profile)
    profile = read_profile(args.profile) if args.profile else None
    journal = given_journal(args)
    if (trace := given_trace(args)) is None:
        trace, profile = await _record(args, profile, journal)
    elif args.flips and trace.reversed_logprobs is None:
        raise FormatError(f"{args.trace} has no reversed reading; make it with `record --flips`")
    evaluation = evaluate(trace, profile)
    if args.html:
        with replacing(args.html) as file:
            file.write(evaluation_page(trace, profile, evaluation).encode())
    if args.json:
        print(evaluation.model_dump_json(indent=2, exclude_none=True))
        if evaluation.in_sample:
            say(IN_SAMPLE)
    else:
        show(*describe_evaluation(evaluation))
    journal.remove()


async def _record(args: Namespace, profile: Profile | None, journal: Journal) -> tuple[Trace, Profile | None]:
    question, examples = given_examples(args)
    async with Admin(args.url) as admin:
        recorder = Recorder(admin, args.model, question, journal)
        served = await recorder.describe()
        if profile is None and (entry := await admin.entry(served.profile_key)) and (found := entry.whole_profile):
            profile = found.under(served.prior_strength) if args.layout in (None, found.reference.layout) else None
        elif profile and (profile.key != served.profile_key or args.layout not in (None, profile.reference.layout)):
            raise FormatError(f"{args.profile} is for another question, model or layout than the one to be read")
        layout = profile.reference.layout if profile else args.layout
        return await recorder.record(examples, layout, args.flips), profile
