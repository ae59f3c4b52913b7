"""The request contract: the table of fields, and how a body is checked against it."""
