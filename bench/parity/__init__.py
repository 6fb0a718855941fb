"""One Trainer script and one ds_config.json, under DeepSpeed and under fastoffload."""
