"""Gives each command the flags of the options that it takes."""

import itertools
import os
import re
import shlex
import subprocess
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

from msgspec import Struct
from typer import Context, Option, Typer
from typer.core import TyperCommand, TyperOption

from epaudit.base import EpauditError
from epaudit.options import Options, Spelling, report_option, spellings

STDOUT = "-"
_AUDITING = ("compare", "record", "verify", "run")
# These come first in --help, in this order.
_USUAL = (
    *("targets", "inputs", "labels", "prompt", "fp16", "against", "max_error", "env", "quick"),
    *("deep", "json", "html", "bundle"),
)

Keywords = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Output:
    """The flags that only the command line has."""

    # fmt: off
    json: str | None = report_option(
        None, "--json FILE", "every figure; - is stdout",
        commands=(*_AUDITING, "bisect", "fix", "env"))
    markdown: str | None = report_option(
        None, "--markdown FILE", "to paste into an issue", commands=(*_AUDITING, "report", "env"))
    html: str | None = report_option(
        None, "--html FILE", "one page that opens offline", commands=(*_AUDITING, "report"))
    junit: str | None = report_option(
        None, "--junit FILE", "for CI", commands=(*_AUDITING, "report"))
    verbose: bool = report_option(False, "-v --verbose", "show every output's figures, and logs")
    quiet: bool = report_option(
        False, "-q --quiet", "no progress on stderr",
        commands=(*_AUDITING, "bisect", "fix", "env", "demo", "selftest"))
    # fmt: on


class Line(Struct, frozen=True):
    """One command line. `keywords` are the library's, for the flags that were given."""

    keywords: Keywords
    output: Output
    arguments: Sequence[str]  # as they were typed

    @property
    def for_an_audit(self) -> Keywords:
        """With the keywords that follow from the line as a whole."""
        join = subprocess.list2cmdline if os.name == "nt" else shlex.join
        whole = {"command": join(["epaudit", *self.arguments]), "pictures": bool(self.output.html)}
        return self.keywords | whole


class _Grouped(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        """The command's own options and the usual ones, and then the others by their groups."""
        groups = defaultdict(list)
        for each in (each for each in self.params if isinstance(each, TyperOption)):
            groups[each.rich_help_panel or "Options"].append(each.get_help_record(ctx))
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl(records)


def with_flags(app: Typer, **settings: Any) -> Callable[[Callable[..., int]], None]:
    """Registers a command. Its first parameter gets the flags of the tables, as a `Line`."""

    def register(function: Callable[..., int]) -> None:
        tables = [spellings(holder, function.__name__) for holder in (Options, Output)]
        flags = {name: each for table in tables for name, each in table.items() if each.flag}

        def command(context: Context, **values: Any) -> int:
            keywords, output = (_parsed(values, table) for table in tables)
            return function(Line(keywords, Output(**output), context.obj), **values)

        first, *_ = signature(command).parameters.values()
        _, *own = signature(function).parameters.values()
        ordered = sorted(flags, key=lambda name: (*_USUAL, name).index(name))
        added = (_parameter(name, flags[name], len(flags) > len(_USUAL)) for name in ordered)
        command.__signature__ = Signature([first, *own, *added])  # type: ignore[attr-defined]
        command.__annotations__ = {}
        app.command(function.__name__, help=function.__doc__, cls=_Grouped, **settings)(command)

    return register


def _parameter(name: str, spelling: Spelling, is_grouped: bool) -> Parameter:
    *flags, last = spelling.flag.split()
    group = spelling.group if is_grouped and name not in _USUAL else None
    flags, metavar = ([*flags, last], None) if spelling.kind is bool else (flags, last)
    option = Option(*flags, metavar=metavar, help=spelling.help, rich_help_panel=group)
    kind: Any = list[str] if spelling.kind is list else spelling.kind
    return Parameter(
        name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )


def _parsed(values: Keywords, table: dict[str, Spelling]) -> Keywords:
    given = {n: v for n, each in table.items() if each.flag and (v := values.pop(n)) is not None}
    return {name: parse(v) if (parse := table[name].parse) else v for name, v in given.items()}


def normalised(arguments: Sequence[str]) -> list[str]:
    """-t=cpu is -t cpu. A flag may not take the next for its value; `env` then writes to stdout."""
    taking = {
        flag
        for holder in (Options, Output)
        for each in spellings(holder, "compare").values()
        for flag in (each.flag.split() if each.kind is not bool else ())
        if flag.startswith("-")
    }
    found: list[str] = []
    end = arguments.index("--") if "--" in arguments else len(arguments)  # a program's own follow
    for word, following in itertools.pairwise([*(arguments[:end] or ["--help"]), "--"]):
        found += [word[:2], word[3:]] if word[2:3] == "=" and word[:2] in taking else [word]
        if word in taking and re.match("--|-[a-zA-Z]", following):
            if arguments[0] != "env" or word == "--env":
                raise EpauditError(f"{word} needs a value; see `epaudit {arguments[0]} --help`")
            found.append(STDOUT)
    return [*found, *arguments[end:]]
