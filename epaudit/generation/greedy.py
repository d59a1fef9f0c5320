"""Has a loop choose its own tokens: the reference for an audit, and a target after a flip."""

from collections.abc import Sequence

import numpy as np

from epaudit.backends import Run, RunFailed, Workload
from epaudit.base import EpauditError, mapped, progress, replace
from epaudit.base.threads import Lanes
from epaudit.generation.loop import Loop, Stages
from epaudit.generation.prompts import Prompt, Prompts
from epaudit.generation.script import Chain, Script, Writer


def generated(loop: Loop, writer: Writer, prompts: Prompts) -> tuple[Script, Run]:
    """The reference's greedy tokens for each prompt, and its logits at every step of the script.

    It goes on past the end of a text, so that every prompt has all its steps.
    """
    reference, done, runs = loop.network.reference, list[Prompt](), list[Run]()
    lanes, count = Lanes(), min(loop.runner.lanes(loop.network.source.size), len(prompts.each))
    stages = [loop.stages(replace(reference, lane="prompts" * n)) for n in range(count)]

    def generate(prompt: Prompt) -> tuple[Chain, list[Run]]:
        with lanes.one_of(count) as lane:
            progress.say(f"generating with the reference: {prompt.label}")
            chain = writer.alone(_with_language(loop, stages[lane], writer, prompt))
            return continued(loop, stages[lane], writer, chain, 0, prompts.steps)

    try:
        for chain, steps in mapped(generate, prompts.each, count):
            done, runs = [*done, *chain.rows], [*runs, *steps]
        for each in stages[1:]:
            loop.retire(each)
        outputs = [run.outputs[0] for run in runs]
        script = Script(writer, replace(prompts, each=tuple(done)), outputs[0])
        if batch := script.calls[len(outputs) :]:
            outputs += loop.through(stages[0], batch).succeeded().outputs
    except RunFailed as error:
        if error.failure.stage != "run":
            refused = Run(reference, Workload(), failure=error.failure)
            raise EpauditError(reference.backend.refusal(loop.runner, refused)) from error
        where = next((prompt.label for prompt in prompts.each[len(done) :]), "a padded batch")
        raise EpauditError(
            f"the reference cannot run the loop of {loop.wiring.export.info.name} on {where}: "
            f"{error.failure.message.rstrip('.')}. Audit your own loop with `epaudit run`"
        ) from error
    workload = Workload(script.calls)
    return script, replace(runs[-1], target=reference, workload=workload, outputs=tuple(outputs))


def continued(
    loop: Loop, stages: Stages, writer: Writer, chain: Chain, row: int, steps: int
) -> tuple[Chain, list[Run]]:
    """With that many tokens in one row, after those that it has. Raises RunFailed."""
    runs = []
    made = loop.steps(stages, writer, lambda: chain, steps)  # it sees each token that is added
    for step, (logits, run) in enumerate(made):
        prompt = chain.rows[row]
        if step == len(prompt.tokens):
            token = int(writer.vocabulary.scores(logits[row], prompt.given, prompt.tokens).argmax())
            chain = with_tokens(chain, row, (*prompt.tokens, token))
        runs.append(run)
        progress.count(f"step {step + 1} of {steps}", step + 1, steps)
    return chain, runs


def with_tokens(chain: Chain, row: int, tokens: Sequence[int]) -> Chain:
    rows = list(chain.rows)
    rows[row] = replace(rows[row], tokens=tuple(tokens))
    return replace(chain, rows=tuple(rows))


def _with_language(loop: Loop, stages: Stages, writer: Writer, prompt: Prompt) -> Prompt:
    """A multilingual Whisper names it in a step of its own."""
    if not (languages := writer.vocabulary.languages):
        return prompt
    ((logits, _),) = loop.steps(stages, writer, lambda: writer.alone(prompt), 1)
    language = languages[int(np.argmax(logits[0, languages]))]
    return replace(prompt, given=writer.vocabulary.start(language))
