"""Providers, environments, and the worker processes that run models in them."""
