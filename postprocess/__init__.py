"""The actors that own tokenizers: templates, text in and out, stops and output parsers."""
