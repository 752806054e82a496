"""`make kernel-report`: what the CUDA kernels cost, counted without a GPU.

workloads.py lists the calls, launches.py runs them on the emulator, machine_code.py reads what nvcc
made of each kernel, costs.py puts the two together, and budgets.py holds the limits.
"""
