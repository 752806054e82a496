// Shows how the kernels would share out their work on a machine with more cores.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace fracconv {

// Runs `work` with thread_count() at `threads`, each thread's part in turn on the calling thread.
// For every outermost parallel_for that passes its grain, gives its length over its longest part's.
std::vector<double> count_parts(int64_t threads, const std::function<void()>& work);

}  // namespace fracconv
