// Sharing a loop among all of torch's threads.
#pragma once

#include "common/cpu/runtime.h"

namespace fracconv {

// Whether `count` items of `cost` simple operations each repay waking the threads.
inline bool worth_sharing(int64_t count, int64_t cost) { return count > grain_for(cost); }

// As parallel_for. torch wakes every thread even for two ranges, so a loop that is worth sharing at
// all is shared among them all.
template <typename Body>
void share_out(int64_t count, int64_t cost, Body body) {
  parallel_for(count, worth_sharing(count, cost) ? 1 : count, body);
}

}  // namespace fracconv
