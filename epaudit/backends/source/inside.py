"""A module that is an object of this process cannot be sent to a worker, so it stays here."""

import io
import json
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from epaudit.backends import logs
from epaudit.backends.process import Process
from epaudit.backends.run import Stage
from epaudit.backends.worker.source_main import Worker


class Inside(Process):
    """It answers as a worker's process does. A call that hangs is left behind, in its thread."""

    def __init__(self, model: Any) -> None:
        self._text, self._is_alive = io.StringIO(), True
        self._worker = Worker(model, self._text)

    @property
    def alive(self) -> bool:
        return self._is_alive

    def ask(self, request: Mapping[str, Any], timeout: float, stage: Stage) -> Any:
        arguments, reply = json.loads(json.dumps(request, default=str)), Future[Any]()

        def answer() -> None:
            try:
                reply.set_result(getattr(self._worker, arguments.pop("do"))(**arguments))
            except Exception as error:
                reply.set_exception(error)

        threading.Thread(target=answer, daemon=True).start()
        try:
            if error := reply.exception(timeout):
                raise self._failed("error", stage, logs.gist(str(error)), type(error).__name__)
        except TimeoutError:
            self.kill()
            raise self._failed("hang", stage, f"hung: no answer in {timeout:g} s") from None
        return json.loads(json.dumps(reply.result()))

    def log(self) -> str:
        return self._text.getvalue()

    def mark_log(self) -> None:
        self._text.seek(0)
        self._text.truncate()

    def kill(self, wait: bool = True) -> None:
        self._is_alive = False
