"""Summing, averaging and measuring gradients."""
