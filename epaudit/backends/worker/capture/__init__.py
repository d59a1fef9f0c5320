"""Records the sessions and calls of an application, from inside its process.

It writes a folder that `epaudit.programs.captured` reads. Every file is whole as soon as it has
its name, since the process may be killed at any moment. Nothing may raise into the application.
`native/` writes the same folder for programs on the C API.
"""
