"""`fastoffload demo`."""
