"""What keeps a whole capture from being a pass, and what to do when it holds nothing."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from epaudit.base import some_of
from epaudit.base.privacy import redact
from epaudit.programs.captured import CapturedSession, noted

BY_HAND = (
    "have the program save its inputs and outputs, and run `epaudit compare MODEL --inputs FILE "
    "--outputs FILE`"
)


def gaps_in(
    folder: Path, sessions: Sequence[CapturedSession], left: Sequence[str]
) -> Iterator[str]:
    """`left` are the processes that have outlived the program."""
    if problems := noted(folder, "problems"):
        yield f"The capture missed something: {redact(problems[0])}."
    if others := len(noted(folder, "others")):
        yield f"{others:,} further sessions were not captured."
    if left:
        yield (
            f"The program left {some_of(left, 3)} running, and what that does from now on is not "
            "checked; keep it in the foreground, and stop it with Ctrl-C."
        )
    if sessions and not any(session.total for session in sessions):
        has_opened = any(session.opening.ran for session in sessions)
        yield f"No session was called{'; give the program some work' * has_opened}."


def why_nothing(folder: Path, has_failed: bool, unbuilt: str) -> str:
    """The likely reason, and the next step. `unbuilt` says why there is no capture in C, if so."""
    has_python = noted(folder, "python")
    if unbuilt and not has_python:
        return f"no Python took up the capture, and {unbuilt}"
    if has_failed:
        return "it failed before that. Make it run without epaudit first"
    for name, runtime in (("onnxruntime", "ONNX Runtime"), ("tensorrt", "TensorRT")):
        if noted(folder, name):
            return (
                f"it loaded {runtime}, and ran no model. Give it the arguments that make it run one"
            )
    if has_python:
        other = f", and {unbuilt}" if unbuilt else f". If it runs its model another way, {BY_HAND}"
        return f"it never imported onnxruntime or tensorrt{other}"
    return (
        "it loaded no ONNX Runtime that the capture can see. That is so for one that is linked "
        "statically or runs as WebAssembly, for TensorRT in C++, for python -I, -E and -S, for "
        f"frozen programs, and in a container. Run epaudit inside the container, or {BY_HAND}"
    )
