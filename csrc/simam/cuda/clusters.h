#pragma once

namespace fracconv {

// Lets SimAM use thread block clusters on the current GPU, or stops it. They are off until Python
// has compared their result with the plain route's on that GPU.
void allow_clusters(bool allowed);

}  // namespace fracconv
