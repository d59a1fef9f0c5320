"""Wraps ONNX Runtime's classes. Each wrapper hands on its arguments and its result untouched."""

from __future__ import annotations

import inspect
import os
import shutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from . import opening
from .bindings import Bindings
from .imports import Capture
from .log import KeptCall, Log, Logs
from .values import Reader, shape_of

_CHANGE_WEIGHTS = ("add_active_adapter",)
DOES_NOT_WAIT = "disable_synchronize_execution_providers"

Outputs = Callable[[], Mapping[str, Any]]
Ending = Callable[[Outputs, Any], None]


class Hooks:
    """Making one wraps the module `ort`, until the capture stops."""

    def __init__(self, capture: Capture, ort: Any) -> None:
        self.capture, self.ort, self.root = capture, ort, Path(capture.folder)
        self.logs: WeakKeyDictionary[Any, Log | None] = WeakKeyDictionary()
        self.called: WeakKeyDictionary[Any, opening.Called] = WeakKeyDictionary()
        self._new, self._safely = Logs(capture), capture.safely
        self.bindings = Bindings(self._after, self._is_early)
        session, wrap = ort.InferenceSession, capture.wrap
        wrap(session, "__init__", self._init)
        wrap(session, "set_providers", self._set_providers)
        for way in ("run", "run_with_ort_values"):
            wrap(session, way, partial(self._run, way))
        wrap(session, "run_async", self._run_async)
        wrap(session, "run_with_iobinding", self._run_bound)
        self._after(session, "run_with_ortvaluevector", self._uncaptured)
        self._after(session, "io_binding", lambda this, _, made: self.bindings.made(made, this))
        self.bindings.watch(ort.IOBinding)
        self._after(
            getattr(ort, "ModelPackageComponentContext", None), "create_session", self._unpacked
        )
        for name in opening.OPTION_METHODS:
            self._after(ort.SessionOptions, name, partial(self._remember, name))
        for name in ("add_run_config_entry", *_CHANGE_WEIGHTS):
            self._after(ort.RunOptions, name, partial(self._remember, name))

    def _after(self, owner: Any, name: str, then: Callable[[Any, list[Any], Any], None]) -> None:
        """Have `then` hear the object, the arguments and the result of each call of a method."""

        def make(method: Any) -> Any:
            def wrapper(this: Any, *arguments: Any, **keywords: Any) -> Any:
                result = method(this, *arguments, **keywords)
                self._safely(lambda: then(this, _in_order(method, arguments, keywords), result))
                return result

            return wrapper

        self.capture.wrap(owner, name, make)

    def _remember(self, name: str, options: Any, arguments: list[Any], _: object) -> None:
        called = self.called.setdefault(options, [])
        called[:] = [c for c in called if "entry" not in name or c[1][0] != arguments[0]]
        called.append((name, arguments))

    # Sessions

    def _init(self, init: Any) -> Any:
        def wrapper(session: Any, *arguments: Any, **keywords: Any) -> None:
            names = ("path_or_bytes", "sess_options", "providers", "provider_options")
            log = self._safely(self._open, session, {**dict(zip(names, arguments)), **keywords})
            self._opening(log, session, lambda: init(session, *arguments, **keywords))

        return wrapper

    def _set_providers(self, method: Any) -> Any:
        def wrapper(session: Any, providers: Any = None, provider_options: Any = None) -> None:
            log = self.logs.get(session)
            if log and not log.active:  # inside a call, it is ONNX Runtime that falls back
                log = self._safely(self._reopen, session, log, providers, provider_options)
            self._opening(log, session, lambda: method(session, providers, provider_options))

        return wrapper

    def _opening(self, log: Log | None, session: Any, job: Callable[[], None]) -> None:
        if log is None:
            return job()
        try:
            job()
        except Exception as error:
            self._safely(partial(log.update, error=str(error)))
            raise
        self._safely(lambda: log.update(**opening.running(self.ort, session, log.facts)))

    def _open(self, session: Any, given: dict[str, Any]) -> Log | None:
        self.logs[session], options = None, given.get("sess_options")
        if not isinstance(model := given["path_or_bytes"], bytes) and not Path(model).is_file():
            return None  # the application is about to hear of that
        called = self.called.get(options, []) if options else []
        return self._new_log(session, opening.described(self.ort, self.root, given, called))

    def _reopen(self, session: Any, log: Log, providers: Any, options: Any) -> Log | None:
        if not log.calls:
            log.close()
            shutil.rmtree(log.folder)
        return self._new_log(
            session, log.facts | {"asked": opening.providers_of(providers, options)}
        )

    def _unpacked(self, package: Any, given: list[Any], session: Any) -> None:
        """A session from a model package is made without __init__, and knows no path."""
        self.logs[session] = None
        self._adopted(session, opening.model_in(package), next(iter(given), None))

    def _adopt(self, session: Any) -> Log | None:
        """A session from before the capture, or from before a fork."""
        if log := self.logs.get(session):
            return self._new_log(session, log.facts)
        self.logs[session] = None
        if not (model := session._model_path or session._model_bytes):
            raise LookupError("a session that was open before the capture has no file or bytes")
        return self._adopted(session, model, None)

    def _adopted(self, session: Any, model: Any, given_options: Any) -> Log | None:
        options = session.get_provider_options()
        given = {
            "path_or_bytes": model,
            "sess_options": given_options or session.get_session_options(),
            "providers": [(name, options.get(name, {})) for name in session.get_providers()],
        }
        if log := self._open(session, given):
            log.update(**opening.running(self.ort, session, log.facts), adopted=True)
        return log

    def _new_log(self, session: Any, facts: dict[str, Any]) -> Log | None:
        self.logs[session] = None  # so that it is not adopted, should this fail
        self.logs[session] = self._new.new(facts)
        return self.logs[session]

    def _uncaptured(self, session: Any, *_: object) -> None:
        if (log := self.logs.get(session)) and not log.facts.get("uncaptured"):
            log.update(uncaptured="run_with_ortvaluevector")

    # Calls

    def _is_early(self, session: Any) -> bool:
        log = self.logs.get(session) if session else None
        return not log or log.is_early

    def _begin(
        self,
        session: Any,
        way: str,
        feed: Mapping[str, Any],
        options: Any,
        as_bound: Mapping[str, Any] = {},
        **facts: Any,
    ) -> Ending | None:
        """Returns what to call when the call has ended."""
        log = self.logs.get(session)
        if log.pid != os.getpid() if log else session not in self.logs:
            log = self._adopt(session)
        if log is None:
            return None
        number, keeps = log.begin(tuple(map(shape_of, feed.values())))

        def kept() -> KeptCall:
            called = self.called.get(options, []) if options else []
            entries = {each[0]: each[1] for name, each in called if name not in _CHANGE_WEIGHTS}
            adapted = any(name in _CHANGE_WEIGHTS for name, _ in called)
            known = {"way": way, "options": entries, "adapted": adapted, **facts}
            wait("synchronize_inputs")
            return KeptCall(log, number, Reader(session), feed, known, as_bound)

        def wait(how: str) -> None:
            """For the device, where the application does that itself."""
            called = self.called.get(options, []) if options else []
            if any(each == [DOES_NOT_WAIT, "1"] for _, each in called):
                getattr(session.io_binding(), how)()

        call = self._safely(kept) if keeps else None

        def end(outputs: Outputs, error: Any) -> None:
            log.leave()
            ended = call or (kept() if error and log.wants_error() else None)
            if ended and not isinstance(error, (KeyboardInterrupt, SystemExit)):
                wait("synchronize_outputs")
                ended.end(outputs, str(error) if error else None)

        return end

    def _around(self, end: Ending | None, job: Any, outputs: Callable[[Any], Any]) -> Any:
        if end is None:
            return job()
        try:
            result = job()
        except BaseException as error:
            self._safely(end, dict, error)
            raise
        self._safely(end, partial(outputs, result), None)
        return result

    def _run(self, way: str, method: Any) -> Any:
        def wrapper(session: Any, *arguments: Any, **keywords: Any) -> Any:
            given = _in_order(method, arguments, keywords) if keywords else arguments
            names, feed, options = (*given, None, None, None)[:3]
            return self._around(
                self._safely(self._begin, session, way, feed, options),
                partial(method, session, *arguments, **keywords),
                partial(_named, session, names),
            )

        return wrapper

    def _run_async(self, method: Any) -> Any:
        def wrapper(
            session: Any,
            output_names: Any,
            input_feed: Any,
            callback: Any,
            user_data: Any,
            run_options: Any = None,
        ) -> Any:
            end = self._safely(self._begin, session, "run_async", input_feed, run_options)

            def heard(results: Any, data: Any, error: str) -> Any:
                self._safely(end, lambda: _named(session, output_names, results), error)
                return callback(results, data, error)

            try:
                then = heard if end else callback
                return method(session, output_names, input_feed, then, user_data, run_options)
            except Exception as error:
                if end:
                    self._safely(end, dict, error)
                raise

        return wrapper

    def _run_bound(self, method: Any) -> Any:
        def begin(session: Any, binding: Any, options: Any) -> Ending | None:
            bound, way = self.bindings[binding], "run_with_iobinding"
            fresh, as_bound = bound.take()
            return self._begin(
                session, way, bound.inputs, options, as_bound, fresh=fresh, binding=id(binding)
            )

        def wrapper(session: Any, iobinding: Any, run_options: Any = None) -> Any:
            return self._around(
                self._safely(begin, session, iobinding, run_options),
                lambda: method(session, iobinding, run_options),
                lambda _: dict(zip(self.bindings[iobinding].outputs, iobinding.get_outputs())),
            )

        return wrapper


def _in_order(method: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
    """The arguments by position, with None for any that are left out before the last."""
    if not keywords or not inspect.isfunction(method):
        return [*arguments, *keywords.values()]
    code = inspect.unwrap(method).__code__
    later = code.co_varnames[1 + len(arguments) : code.co_argcount]
    return [*arguments, *map(keywords.get, later)]


def _named(session: Any, names: Any, results: Any) -> dict[str, Any]:
    """None stands for an output that was asked for and did not come."""
    names = names or [each.name for each in session.get_outputs()]
    return {**dict.fromkeys(names), **dict(zip(names, results))}
