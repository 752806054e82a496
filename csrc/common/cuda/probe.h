#pragma once

namespace fracconv {

// Why this build's kernels cannot run on the current GPU, or null if they can.
const char* current_device_error();

// As CUDART_VERSION: 13000 is 13.0.
int toolkit_version();

}  // namespace fracconv
