"""`fastoffload plan`."""
