"""Training speed and memory of fastoffload and its peers: ``python -m bench.training --help``.

Each system runs in a child process. The parent imports neither torch nor the engine, so it holds
no GPU context and next to no RAM while a job is measured.
"""
