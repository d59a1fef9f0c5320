"""Makes the case of a source model, which decides what inputs are valid, and that of its export."""

from collections.abc import Sequence
from contextlib import suppress

from epaudit.backends import Call, Network, Runner, Target, Workload
from epaudit.backends.source.backend import complaint
from epaudit.base import EpauditError, progress, replace
from epaudit.base.threads import outcome
from epaudit.judge.bounded import bounded_case
from epaudit.judge.case import Case
from epaudit.judge.gaps import Refusal
from epaudit.judge.samples import sample_case
from epaudit.model.halving import narrowest_float
from epaudit.options import Options


def source_case(
    runner: Runner, network: Network, source: Target, targets: Sequence[Target], options: Options
) -> Case:
    """Its answers and its variations are the source's. Its envelope is the graph's."""
    network.source.editable_graph()
    opening = runner.start(runner.run, network.reference, Workload())
    progress.say(f"loading {source.label}")
    if (loaded := runner.run(source.on(network), Workload())).failure:
        raise EpauditError(source.backend.refusal(runner, loaded))
    if outcome(opening).failure:  # onnx.reference may mend it
        network = sample_case(runner, network, replace(options, samples=1)).model
    try:
        case = bounded_case(runner, network.with_origin(source), targets, options)
    except Refusal as refusal:
        which = "given" if options.inputs else "generated"
        advice = "Check them" if options.inputs else "Give --shape, --range or real --inputs"
        doing = f"on the {which} inputs"
        raise EpauditError(complaint(source, refusal.failure, doing, advice)) from refusal
    limits = replace(case.limits, stored_in=narrowest_float(network.graph))
    return replace(case, model=network, limits=limits)


def exported_case(
    runner: Runner, source: Case, targets: Sequence[Target], options: Options
) -> Case | None:
    """The same calls with the graph's own answers, for the providers.

    If it refuses a sample, it gets inputs of its own. None where it runs no input at all.
    """
    network, answers = source.model, {}
    for call in source.workload.samples:
        if not (run := runner.run(network.reference, Workload((call,)))).failure:
            answers[call], last = run.outputs[0], run
        elif not call.variation:
            with suppress(Refusal):
                return bounded_case(runner, network, targets, options)
            return None
    runner.release(network.reference)
    run = replace(last, workload=Workload(tuple(answers)), outputs=tuple(answers.values()))
    calls: list[Call] = [call for call in source.workload.calls if call in answers]
    varier = source.varier and source.varier.of_graph(network, run.outputs[0])
    case = replace(source, answers=run, varier=varier, varying=frozenset[str]())
    limits = replace(case.limits, stored_in="fp32")
    return replace(case, limits=limits).on(calls, source.workload.concurrency)
