"""A child process's side of the conversation: one JSON request a line, and a reply to each."""

import errno
import json
import os
import sys
import threading
import time

MARKER = "epaudit-1:"  # starts each reply; other code may have printed to stdout first
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def serve(handler: object) -> None:
    """A request's "do" names a method of `handler`, and its other keys are the arguments."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # ONNX Runtime prints some errors on stdout
    sys.stdout = sys.stderr
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    for line in sys.stdin:
        request = json.loads(line)
        try:
            reply = {"result": getattr(handler, request.pop("do"))(**request)}
        except Exception as error:
            reply = {"error": str(error) or type(error).__name__, "kind": type(error).__name__}
            reply["disk"] = isinstance(error, OSError) and error.errno in DISK_FULL
        sys.stderr.flush()
        replies.write(f"\n{MARKER}{json.dumps(reply)}\n")
        replies.flush()


def _exit_with_parent() -> None:
    parent = os.getppid()
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
