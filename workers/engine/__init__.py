"""The engine: which tokens a step computes, and in which KV blocks. Start at `engine.py`."""
