#include <cuda_runtime.h>

#include "common/cuda/probe.h"

namespace fracconv {
namespace {

__global__ void probe_kernel() {}

}  // namespace

const char* current_device_error() {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe_kernel);
  cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

int toolkit_version() { return CUDART_VERSION; }

}  // namespace fracconv
