"""Audit ONNX Runtime's execution providers: is the difference rounding or a fault, and why?"""

import importlib
from typing import TYPE_CHECKING, Any

from epaudit.base.errors import EpauditError
from epaudit.base.version import __version__

if TYPE_CHECKING:
    from epaudit.api import (
        bisect,
        capture,
        compare,
        convert_to_fp16,
        convert_to_fp32,
        fingerprint,
        fix,
        load_audits,
        record,
        render,
        run,
        verify,
    )
    from epaudit.records import (
        Audit,
        Audits,
        Bisection,
        Cause,
        Culprit,
        Fault,
        Fingerprint,
        OutputResult,
        Pattern,
        ProgramAudit,
        Remedy,
        Repair,
        TargetResult,
        Verdict,
    )

__all__ = [
    "Audit",
    "Audits",
    "Bisection",
    "Cause",
    "Culprit",
    "EpauditError",
    "Fault",
    "Fingerprint",
    "OutputResult",
    "Pattern",
    "ProgramAudit",
    "Remedy",
    "Repair",
    "TargetResult",
    "Verdict",
    "__version__",
    "bisect",
    "capture",
    "compare",
    "convert_to_fp16",
    "convert_to_fp32",
    "fingerprint",
    "fix",
    "load_audits",
    "record",
    "render",
    "run",
    "verify",
]


def __getattr__(name: str) -> Any:
    """Names load on first use, since every run of pytest loads the plugin."""
    if name == "testing":
        return importlib.import_module("epaudit.testing")
    if name not in __all__:
        raise AttributeError(f"module 'epaudit' has no attribute {name!r}")
    return getattr(
        importlib.import_module("epaudit.records" if name[0].isupper() else "epaudit.api"), name
    )


def __dir__() -> list[str]:
    return __all__
