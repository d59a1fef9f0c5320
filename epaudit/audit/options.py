"""Everything that a user can ask of an audit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from epaudit.errors import EpauditError
from epaudit.model.inputs.request import InputRequest, Source
from epaudit.verdict.limits import Limits

DEFAULT_TIMEOUT = 900.0  # for one build or one run; TensorRT builds take minutes
DEFAULT_BUDGET = 120.0


@dataclass(frozen=True)
class Options:
    targets: Sequence[str] = ()
    env: str | None = None
    reference: str = "cpu"
    provider_options: Mapping[str, str] = field(default_factory=dict)  # by PROVIDER.KEY
    fp16: bool = False
    tf32: bool | None = None
    engine_cache: Path | None = None
    fresh: bool = False
    inputs: InputRequest = field(default_factory=InputRequest)
    outputs: Sequence[Source] = ()
    outputs_precision: str = "fp32"
    limits: Limits = field(default_factory=Limits)
    explain: bool = True
    explain_budget: float = DEFAULT_BUDGET
    timeout: float = DEFAULT_TIMEOUT
    custom_ops: Sequence[Path] = ()
    pictures: bool = False  # of clean outputs too
    command: str = ""

    def __post_init__(self) -> None:
        if not self.timeout > 0 or not self.explain_budget >= 0:
            raise EpauditError(
                "--timeout and --explain-budget take seconds; give a positive number"
            )
        for library in self.custom_ops:
            if not library.is_file():
                raise EpauditError(f"there is no custom-op library {library}; check the path")
        if self.engine_cache and not self.engine_cache.is_dir():
            raise EpauditError(
                f"--engine-cache: there is no folder {self.engine_cache}; give your cache's "
                "folder, or an empty one to check a cold build against a warm one"
            )


def parse_provider_options(texts: Sequence[str]) -> dict[str, str]:
    options = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals:
            raise EpauditError(f"cannot read -O {text!r}; write it as PROVIDER.KEY=VALUE")
        options[key] = value
    return options
