"""What epaudit asks of a runtime. A new one fills in the abstract methods, and may do the rest."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from msgspec import Struct
from onnx import NodeProto

from epaudit.backends.process import Process
from epaudit.backends.profiles import Bounds
from epaudit.backends.run import Call, Run, Workload
from epaudit.backends.target import OWN, Environment, Target, Traits, Variables
from epaudit.backends.workers import Worker, launch_script
from epaudit.backends.workspace import Workspace
from epaudit.base import EpauditError
from epaudit.model.rewrites import Rewrite
from epaudit.records import Runtime

if TYPE_CHECKING:
    from epaudit.backends.runner import Runner

SCRIPTS = Path(__file__).with_name("worker")


class Cure(Struct, frozen=True):
    """A cause, with the target in which a run is to show, or has shown, the fault to be gone."""

    kind: str
    summary: str
    target: Target | None = None
    change: str = ""  # the experiment, in words
    specific: bool = False  # it touches this fault alone, and so would leave another standing
    is_reference: bool = False  # its target is the reference in all but name
    tensor: str | None = None
    optimizers: tuple[str, ...] = ()
    misreading: Rewrite | None = None  # with it, the reference gives the target's values
    parts: tuple[tuple["Cure", tuple[NodeProto, ...]], ...] = ()  # where it cures several faults

    @classmethod
    def of_optimizers(cls, names: tuple[str, ...], target: Target) -> Self:
        """That of a target in which these are turned off."""
        summary = f"the graph optimiser{'s' if names[1:] else ''} {', '.join(names)}"
        return cls("optimizer", summary, target, specific=True, optimizers=names)


class Backend(ABC):
    """It holds no state. Its `worker` is a script that answers as `worker/main.py` does."""

    worker: Path
    needs: str  # what an environment must have, for when its worker does not start

    # Naming its targets

    @abstractmethod
    def name_of(self, text: str) -> str | None:
        """The name in a label, for any spelling that -t takes. None if it is not its own."""

    @abstractmethod
    def names(self, runner: "Runner | None" = None, where: Environment = OWN) -> list[str]:
        """For -t: those that an environment offers or, without one, all that it knows."""

    def target(self, name: str, options: Mapping[str, str]) -> Target:
        """With those of the -O options that are meant for it."""
        own = {key: value for key, value in options.items() if key.startswith(f"{name}.")}
        return Target(self, name, options=own)

    @abstractmethod
    def traits(self, target: Target) -> Traits: ...

    # Running them

    def variables(self, target: Target) -> Variables:
        """What its worker is started with."""
        return dict(target.environ)

    def launch(self, workspace: Workspace, target: Target) -> Process:
        """Start its worker."""
        return launch_script(workspace, target, self.worker, answers=True)

    @abstractmethod
    def runtime(self, hello: Mapping[str, Any]) -> Runtime:
        """From a worker's first reply. Raises ValueError, with the reason, if that will not do."""

    @abstractmethod
    def open(self, worker: Worker, target: Target, file: Path, calls: Sequence[Call]) -> Run:
        """Have the worker open the file. One that `tunes` is given the calls that will come."""

    def ready(self, runner: "Runner", target: Target) -> Run:
        """A run of no calls: with the target as it must be run, or with why it is skipped."""
        return Run(target, Workload())

    def diagnosed(self, runner: "Runner", run: Run) -> Run:
        """With a failure's stage set to "start" if the set-up is at fault, and not the model."""
        return run

    def vetted(self, runner: "Runner", target: Target) -> list[str]:
        """Warnings about its settings. Raises EpauditError for one that cannot be made."""
        return []

    def bounds(self, runner: "Runner", target: Target) -> list[Bounds]:
        """If there are any, it only takes inputs that lie within one of them."""
        return []

    def private_keys(self, runner: "Runner", target: Target) -> set[str]:
        """Its session settings that mean nothing to the runtime, and so may hold secrets."""
        return set()

    def refusal(self, runner: "Runner", run: Run) -> str:
        """For a reference that has not opened its model: why, and what to do."""
        return f"the reference cannot load the model: {run.failure and run.failure.message}"

    def cache_key(self, runner: "Runner", target: Target, calls: Sequence[Call]) -> object:
        """All that its engine depends on, beside the graph and the machine."""
        return target.precision, target.options, target.session, runner.runtime(target)

    def cache_problem(self, runner: "Runner", target: Target) -> str:
        """Why it would not read an engine cache that epaudit gave it."""
        return ""

    # Explaining their faults

    def experiments(self, runner: "Runner", target: Target, calls: Sequence[Call]) -> list[Cure]:
        """One change each, from the most specific to the bluntest."""
        return []

    def rebuilt(self, runner: "Runner", target: Target) -> Target | None:
        """For one that takes no other graph: a target that builds the model as it was built."""
        return None

    def sharpened(self, cure: Cure, target: Target, tried: "Attempt") -> Cure | None:
        """A narrower cure than a blunt one of its own experiments."""
        return None

    def untied(self, target: Target) -> Target:
        """Without the settings that name the model's inputs or dimensions."""
        return target

    def joined(self, first: Mapping[str, str], second: Mapping[str, str]) -> dict[str, str]:
        """Settings that do what both do."""
        return {**first, **second}

    def build_flags(self, run: Run) -> str | None:
        """How to build as this run did, where a builder takes flags and there is no session."""
        return None

    def tf32_off(self, runner: "Runner", target: Target) -> dict[str, str]:
        """The options that turn TF32 off, where it takes no variable."""
        return {}

    def unfused(self, runner: "Runner", target: Target) -> set[str]:
        """The values that are still there in the graph that it really runs, if it can tell."""
        return set()

    def fused_layers(self, run: Run, nodes: Collection[str]) -> list[str]:
        """The runtime's own names for the kernels in which it has joined these nodes."""
        return []

    def warnings_on(self, runs: Iterable[Run], kind: str, nodes: Collection[str]) -> list[str]:
        """The runtime's own warnings that bear on this kind of cause, or on these nodes."""
        return []

    def exclusions(
        self, runner: "Runner", target: Target, nodes: Sequence[NodeProto]
    ) -> Iterator[tuple[Target, bool]]:
        """Each way to leave the nodes to another runtime, and whether it goes by their types."""
        return iter(())

    def advice(self, runner: "Runner", faulty: Run, clean: Run) -> str:
        """What to change in an application, to get from the one run to the other."""
        return f"run it as {clean.target.spec}"

    def reproducer(self, runner: "Runner", folder: Path, run: Run, case: dict[str, Any]) -> Path:
        """Add a script that makes the run, to a folder that has its model and values."""
        raise EpauditError(f"there is no script for {run.target.traits.name}")


Attempt = Callable[[Target], tuple[bool, Run]]  # whether the target is clean, and its run
