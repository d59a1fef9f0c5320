"""The command line's spelling. A flag that is not given stays absent: the library has defaults."""

import argparse
from typing import Any, NoReturn

from epaudit.errors import EpauditError
from epaudit.version import __version__

_EXIT_CODES = """exit codes:
  0  no fault    1  a target diverged or failed    2  unusable model, input or option
  3  inconclusive: a target is unstable, or one that was asked for was not checked"""
_ENV = "a Python executable, an environment's folder, or pip requirements"


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
            formatter_class=formatter,
            **settings,
        )

    def error(self, message: str) -> NoReturn:
        raise EpauditError(f"{message}; see `{self.prog} --help`")


def build_parser() -> Parser:
    parser = Parser(
        prog="epaudit",
        description="Audit ONNX Runtime's execution providers: rounding or a fault, and why?",
        epilog=f"Start with `epaudit demo`, or `epaudit compare model.onnx`.\n\n{_EXIT_CODES}",
    )
    parser.add_argument("--version", action="version", version=f"epaudit {__version__}")
    commands = parser.add_subparsers(dest="verb", metavar="COMMAND", required=True)

    def command(name: str, words: str, operands: str = "", epilog: str | None = None) -> Parser:
        usage = f"epaudit {name} {operands} [options]".replace("  ", " ")
        return commands.add_parser(
            name, help=words, description=words, usage=usage, epilog=epilog, prog=f"epaudit {name}"
        )

    compare = command(
        "compare", "Run every usable target, judge it, and explain each fault", "MODEL", _EXIT_CODES
    )
    compare.add_argument("model", metavar="MODEL", help="an .onnx or .ort file")

    env = command("env", "Fingerprint this environment, and say why a provider cannot start")
    env.add_argument("--env", help=_ENV)
    for form in ("json", "markdown"):
        env.add_argument(f"--{form}", nargs="?", const="-", metavar="FILE", help="default: stdout")
    env.add_argument("--diff", nargs=2, metavar=("A.json", "B.json"), help="show what differs")

    record = command(
        "record", "Compare, and save the case as a baseline", "MODEL... -o FILE", _EXIT_CODES
    )
    record.add_argument("models", nargs="+", metavar="MODEL", help="models, or folders of them")
    record.add_argument(
        "-o", "--output", metavar="FILE", help="a folder for several models (default: NAME.epaudit)"
    )

    verify = command(
        "verify", "Run a baseline's case again: is it safe here and now?", "FILE...", _EXIT_CODES
    )
    verify.add_argument(
        "baselines", nargs="+", metavar="FILE", help="baselines, or folders of them"
    )
    verify.add_argument("--model", metavar="PATH", help="default: where it was, or beside the file")
    verify.add_argument(
        "--allow-model-change", action="store_true", help="accept a model with another hash"
    )

    bisect = command(
        "bisect", "Find the release that changed a result", "MODEL --good VERSION --bad VERSION"
    )
    bisect.add_argument("model", metavar="MODEL")
    bisect.add_argument("--good", required=True, metavar="VERSION")
    bisect.add_argument("--bad", required=True, metavar="VERSION")
    bisect.add_argument(
        "--package", help="default: onnxruntime; --env adds requirements to each release"
    )
    bisect.add_argument("--json", metavar="FILE", help="- is stdout")

    report = command(
        "report", "Render saved audits; several make one table across machines", "FILE..."
    )
    report.add_argument("audits", nargs="+", metavar="FILE", help="from --json, or folders of them")
    _add_formats(report.add_argument_group("reports (default: Markdown on stdout; - is stdout)"))

    demo = command("demo", "Build small example models and compare them, offline")
    demo.add_argument("--keep", metavar="DIR", help="leave the models in this new folder")

    cache = command("cache", "List or clear the cached environments and engines", "[list|clear]")
    cache.add_argument("action", nargs="?", choices=["list", "clear"], default="list")

    for each in (compare, record, verify, bisect):
        _add_targets(each, chooses=each is not verify, caches=each is not bisect)
        if each is not verify:
            _add_inputs(each, saves=each is not bisect)
        _add_verdict(each, explains=each is not bisect, external=each in (compare, record))
        if each is not bisect:
            _add_reports(each)
    for each in (compare, record, verify, bisect, env, demo):
        each.add_argument("-q", "--quiet", action="store_true", help="no progress on stderr")
    return parser


def _add_targets(parser: Parser, chooses: bool, caches: bool) -> None:
    add = parser.add_argument_group("targets").add_argument
    add(
        "-t", "--target", action="append", dest="targets", metavar="TARGET",
        help="PROVIDER[:PRECISION][@ENV], as cuda:tf32 or cpu@onnxruntime==1.20.1; repeatable "
        f"(default: {'every provider' if chooses else 'those recorded'})",
    )  # fmt: skip
    add("--env", help=f"where the reference and targets without @ run: {_ENV}")
    add(
        "-O",
        "--option",
        action="append",
        dest="options",
        metavar="PROVIDER.KEY=VALUE",
        help="a provider option",
    )
    add("--custom-ops", action="append", metavar="LIBRARY", help="a library of custom operators")
    add("--timeout", type=float, metavar="SECONDS", help="for one build or run (default: 900)")
    if chooses:
        add("--fp16", action="store_true", help="add fp16 targets")
        add(
            "--tf32",
            action=argparse.BooleanOptionalAction,
            help="keep only the targets with TF32 on, or off",
        )
        add("--reference", metavar="TARGET", help="default: cpu, without graph optimisation")
    if caches:
        add("--engine-cache", metavar="DIR", help="audit a TensorRT or OpenVINO cache, on a copy")
        add("--fresh", action="store_true", help="build engines again, without epaudit's cache")


def _add_inputs(parser: Parser, saves: bool) -> None:
    add = parser.add_argument_group("inputs (those not given are generated)").add_argument
    add(
        "--inputs",
        action="append",
        metavar="[NAME=]PATH",
        help=".npz, .npy, .pb, .bin, .json, .safetensors, .py, a picture or a folder; repeatable",
    )
    add(
        "--shape",
        action="append",
        dest="shapes",
        metavar="NAME=1x3x224x224",
        help="an input's shape",
    )
    add(
        "--dim",
        action="append",
        dest="dims",
        metavar="NAME=N[,N...]",
        help="a named dimension; several values sweep it",
    )
    add("--range", action="append", dest="ranges", metavar="NAME=LO:HI", help="an input's values")
    add("--samples", type=int, metavar="N", help="default: 1, or all that are given")
    add("--seed", type=int, metavar="N", help="default: 0")
    add(
        "--image-scale",
        metavar="LO:HI",
        help="or imagenet (default: 0:1); write --image-scale=-1:1",
    )
    add("--image-resize", metavar="HOW", help="stretch (default), crop or none")
    add("--image-layout", metavar="LAYOUT", help="auto (default), nchw or nhwc")
    add("--image-channels", metavar="ORDER", help="rgb (default) or bgr")
    if saves:
        add("--save-inputs", metavar="FILE", help="write what was used, as .npz or .json")


def _add_verdict(parser: Parser, explains: bool, external: bool) -> None:
    add = parser.add_argument_group("verdict").add_argument
    for name, kind in (("atol", "absolute"), ("rtol", "relative")):
        add(
            f"--{name}",
            action="append",
            metavar="[OUTPUT=]VALUE",
            help=f"your own {kind} limit, in place of the envelope",
        )
    if external:
        add(
            "--outputs",
            action="append",
            metavar="[NAME=]PATH",
            help="judge outputs made elsewhere, as the target `external`",
        )
        add(
            "--outputs-precision",
            metavar="PRECISION",
            help="what they were made at (default: fp32)",
        )
    if explains:
        add("--no-explain", action="store_false", dest="explain", help="give verdicts only")
        add("--explain-budget", type=float, metavar="SECONDS", help="default: 120")


def _add_reports(parser: Parser) -> None:
    group = parser.add_argument_group("reports (- is stdout)")
    group.add_argument("--json", metavar="FILE", help="the whole audit")
    _add_formats(group)
    group.add_argument("--bundle", metavar="FILE.zip", help="the report with a reproducer")
    group.add_argument(
        "-v", "--verbose", action="store_true", help="show every output's figures, and logs"
    )


def _add_formats(group: Any) -> None:
    group.add_argument("--markdown", metavar="FILE", help="to paste into an issue")
    group.add_argument("--template", metavar="FORM", help="onnxruntime (default) or tensorrt")
    group.add_argument("--html", metavar="FILE", help="one page that opens offline")
    group.add_argument("--junit", metavar="FILE", help="for CI")
    group.add_argument(
        "--anonymize",
        action="store_true",
        help="keep the model's names and values out of all reports",
    )
