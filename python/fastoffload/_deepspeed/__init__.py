"""DeepSpeed's configuration files: how they are read and what they mean. No torch is needed."""
