"""Baton, an LLM inference server: the command line and the supervision of a deployment."""

__version__ = "0.1.0"
