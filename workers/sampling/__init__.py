"""From logits to tokens, as a pure function of (request, tokens so far). Start at `sampler.py`."""
