"""Accelerate on the engine. Nothing here needs Trainer."""
