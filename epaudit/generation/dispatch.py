"""Chooses the pipeline. The code of loops is only loaded for an export."""

from epaudit.audit.pipeline import Pipeline
from epaudit.audit.subject import plan_subject
from epaudit.errors import EpauditError
from epaudit.generation.export import Export, open_model
from epaudit.generation.fetching import fetched
from epaudit.model.load import Model
from epaudit.options import Options
from epaudit.runtime.executor import Executor


def pipeline_for(executor: Executor, model: Model, options: Options) -> Pipeline:
    """That of a loop for an export, and the usual one for a single graph."""
    original = None
    if options.against:
        is_export = isinstance(model, Export)
        is_split = isinstance(model, Export) and "first" in model.parts
        original = open_model(fetched(options.against, is_export), is_export, is_split)
    if not isinstance(model, Export):
        if isinstance(original, Export):
            raise EpauditError(
                f"{original.path} is a folder and {model.path.name} one graph; give two of a kind"
            )
        return Pipeline(plan_subject(executor, model, original, options), options)
    assert original is None or isinstance(original, Export)
    from epaudit.generation.pipeline import loop_pipeline

    return loop_pipeline(executor, model, original, options)
