"""The samples of an audit with the reference that answers them: what targets are checked on."""
