"""The HTTP front end: dialects, validation, routing and streaming. No torch, no tokenizer."""
