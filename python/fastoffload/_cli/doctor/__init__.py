"""`fastoffload doctor`."""
