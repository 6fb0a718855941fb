"""DeepSpeed's configuration files."""
