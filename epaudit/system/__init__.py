"""The fingerprint of a machine, and the rules that diagnose its set-up."""
