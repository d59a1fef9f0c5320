"""The commands. Each makes a case, and hands it to the one audit in audit.py."""
