"""`fastoffload run`."""
