"""Where each array of a parameter is stored, and safe access to it."""
