"""Assembling the layers below into one engine."""
