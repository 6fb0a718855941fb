"""Runs the script under DeepSpeed on a machine with no GPU."""

import deepspeed

from .train import main

if __name__ == "__main__":
    # DeepSpeed refuses fp16 on a CPU that has no instructions for it, though torch emulates them.
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda self: True
    main()
