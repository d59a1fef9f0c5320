"""Names the change that turns one program's input into another's. Start at `search.py`.

A change is only named once it has been applied, and has given the other input.
"""
