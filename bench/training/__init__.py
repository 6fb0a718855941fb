"""Training speed and memory of fastoffload and its baselines: `python -m bench.training --help`.

Each system runs in processes of its own. The parent never imports torch, so it holds no GPU context
and next to no RAM while a job is measured. Only fastoffload's public API is used, so PYTHONPATH can
choose another version of it.
"""
