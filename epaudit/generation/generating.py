"""Has a loop choose its own tokens: the reference for an audit, and a target after a flip."""

from collections.abc import Callable, Sequence

import numpy as np

from epaudit import progress
from epaudit.case.refusals import unusable
from epaudit.core.run import Run, RunFailed, Workload
from epaudit.errors import EpauditError
from epaudit.frozen import replace
from epaudit.generation.loop import Loop, Stages
from epaudit.generation.prompts import Prompt, Prompts
from epaudit.generation.script import Chain, Script, Writer
from epaudit.threads import Lanes, mapped


def generated(
    loop: Loop, writer: Writer, prompts: Prompts, announce: Callable[[Workload], None]
) -> tuple[Script, Run]:
    """The reference's greedy tokens for each prompt, and its logits at every step of the script.

    It goes on past the end of a text, so that every prompt has all its steps. The calls are
    announced once the tokens are known.
    """
    stages, done, runs = loop.stages(loop.configuration), list[Prompt](), list[Run]()
    lanes, count = Lanes(), min(loop.executor.abreast(loop.configuration.size), len(prompts.each))
    others = [
        loop.stages(replace(loop.configuration, lane=f"prompts {n}")) for n in range(1, count)
    ]

    def generate(prompt: Prompt) -> tuple[Chain, list[Run]]:
        with lanes.one_of(count) as lane:
            own, steps = (stages, *others)[lane], list[Run]()
            progress.say(f"generating with the reference: {prompt.label}")
            chain = writer.alone(_with_language(loop, own, writer, prompt))
            return continued(loop, own, writer, chain, 0, prompts.steps, steps), steps

    try:
        for chain, steps in mapped(generate, prompts.each, count):
            done, runs = [*done, *chain.rows], [*runs, *steps]
        for each in others:
            loop.retire(each)
        script = Script(writer, replace(prompts, each=tuple(done)))
        announce(Workload(script.calls))
        outputs = [run.outputs[0] for run in runs]
        if batch := script.calls[len(outputs) :]:
            outputs += loop.through(stages, batch).succeeded().outputs
    except RunFailed as error:
        name = loop.wiring.export.info.name
        if error.failure.stage != "run":
            raise unusable(loop, error.failure, name) from error
        where = next((prompt.label for prompt in prompts.each[len(done) :]), "a padded batch")
        raise EpauditError(
            f"the reference cannot run the loop of {name} on {where}: "
            f"{error.failure.message.rstrip('.')}. Audit your own loop with `epaudit run`"
        ) from error
    expected = replace(runs[-1], configuration=loop.configuration)
    return script, replace(expected, workload=Workload(script.calls), outputs=tuple(outputs))


def continued(
    loop: Loop,
    stages: Stages,
    writer: Writer,
    chain: Chain,
    row: int,
    steps: int,
    runs: list[Run] | None = None,
) -> Chain:
    """With that many tokens in one row, after those that it has. Raises RunFailed."""
    running = loop.steps(stages, writer, lambda: chain, steps)  # which sees each new token
    for step, (logits, run) in enumerate(running):
        prompt = chain.rows[row]
        if step == len(prompt.tokens):
            token = int(writer.vocabulary.scores(logits[row], prompt.given, prompt.tokens).argmax())
            chain = with_tokens(chain, row, (*prompt.tokens, token))
        if runs is not None:
            runs.append(run)
        progress.count(f"step {step + 1} of {steps}", step + 1, steps)
    return chain


def with_tokens(chain: Chain, row: int, tokens: Sequence[int]) -> Chain:
    """With these in place of one row's."""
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
