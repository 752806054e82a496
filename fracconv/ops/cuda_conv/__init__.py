"""The convolution on a GPU, as docs/gpu.md describes it.

routes.py has the ops' entry points, which remember each kind of call's route and run it. choice.py
chooses that route. depthwise.py, fused.py and columns.py are the routes, and plan.py lists the ways
in which the last can treat each axis.
"""
