"""Grammars for llguidance: structured outputs, tool calls, and the reasoning before either."""
