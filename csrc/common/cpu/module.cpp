// fracconv._cpu: importing it registers the CPU kernels. It also picks their instruction set.
#include <pybind11/pybind11.h>

#include <atomic>
#include <string>

#include "common/binding.h"
#include "common/cpu/rehearsal.h"
#include "conv/cpu/ordinary.h"

namespace fracconv {
namespace {

constexpr const char* kNames[] = {"baseline", "avx2", "avx512"};

Target best_target() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Target::baseline;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  return avx512 ? Target::avx512 : Target::avx2;
#else
  return Target::baseline;
#endif
}

std::atomic<Target> chosen{best_target()};

pybind11::list instruction_sets() {
  pybind11::list names;
  for (int target = 0; target <= int(best_target()); ++target) names.append(kNames[target]);
  return names;
}

void set_instruction_set(const std::string& name) {
  chosen = Target(instruction_sets().attr("index")(name).cast<int>());
}

pybind11::list parts_of_call(int64_t threads, const pybind11::function& work) {
  pybind11::list found;
  for (const double parts : count_parts(threads, [&] { work(); })) found.append(parts);
  return found;
}

}  // namespace

Target cpu_target() { return chosen; }

}  // namespace fracconv

PYBIND11_MODULE(_cpu, module) {
  using namespace fracconv;
  module.def("instruction_sets", instruction_sets, "Those that this processor runs, best last.");
  module.def("instruction_set", [] { return kNames[int(cpu_target())]; });
  module.def("set_instruction_set", set_instruction_set);
  module.def("count_parts", parts_of_call,
             "Calls a function as if on this many threads. Returns each loop's even parts.");
  module.def(
      "set_use_of_torch", [](int use) { use_of_torch = UseOfTorch(use); },
      "When a convolution goes through torch's: 0 where faster, 1 never, 2 where it can.");
  module.attr("longest_sum_through_torch") = kLongestSum;
  module.attr("compiler") = __VERSION__;
}
