"""What runs under the audited interpreter, which has Python 3.9, numpy and no epaudit.

These files are started by path, and import each other as top-level modules.
"""
