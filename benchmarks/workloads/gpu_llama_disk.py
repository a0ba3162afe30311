"""An 8 GB random llama in 3 GB of VRAM and 1.5 GB of RAM, with the rest on disk."""

from functools import partial

from benchmarks.workloads import gpu_llama

workloads = partial(gpu_llama.workloads, from_disk=True)
