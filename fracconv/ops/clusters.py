"""The switch for the thread block clusters that SimAM's kernels can use from Hopper on."""

from fracconv.ops.library import define

# For the GPU that `like` is on. They start out off.
allow_clusters = define("_allow_clusters(Tensor like, bool allowed) -> ()")
