"""Noise or fault? Start at case.py and checks.py. The arithmetic begins at judgement.py."""

from epaudit.judge.case import Case
from epaudit.judge.checks import answered, check, judge
from epaudit.judge.judgement import Judgement

__all__ = ["Case", "Judgement", "answered", "check", "judge"]
