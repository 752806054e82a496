#include "common/binding.h"

#include "simam/cuda/clusters.h"

namespace fracconv {
namespace {

void allow_clusters_beside(Tensor like, bool allowed) {
  run_on(like, [&](auto, Context&) { allow_clusters(allowed); });
}

}  // namespace

FRACCONV_REGISTER(library) { library.impl("_allow_clusters", TORCH_BOX(&allow_clusters_beside)); }

}  // namespace fracconv
