// Asynchronous copies land as late as they may: at the wait, so that a missing one shows.
#pragma once

#include <cuda_runtime.h>

inline void __pipeline_memcpy_async(void* target, const void* source, size_t bytes) {
  emulator::queue_copy(target, source, bytes);
}
inline void __pipeline_commit() { emulator::commit_copies(); }
inline void __pipeline_wait_prior(size_t groups_left) { emulator::finish_copies(groups_left); }
