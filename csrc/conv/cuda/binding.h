// What the bindings of the GPU's steps share.
#pragma once

#include "conv/arguments.h"
#include "conv/cuda/steps.h"

namespace fracconv {

// Runs `step(arguments..., context)` on the device and the stream of `like`.
template <typename Step, typename... Arguments>
void run_step(const Tensor& like, Step step, const Arguments&... arguments) {
  run_on(like, [&](auto, Context& context) { step(arguments..., context); });
}

}  // namespace fracconv
