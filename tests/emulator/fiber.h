// A function with a stack of its own, which can pause and be resumed.
//
// ucontext only starts it. Later switches use _setjmp, which makes no system call.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <memory>
#include <span>

#ifdef FRACCONV_SANITIZE
#include <sanitizer/asan_interface.h>
#else
#define __sanitizer_start_switch_fiber(...)
#define __sanitizer_finish_switch_fiber(...)
#define __asan_unpoison_memory_region(...)
#endif

namespace emulator {

class Fiber {
 public:
  // Returns when the fiber pauses. `entry` must never return.
  void resume(void (*entry)()) {
    if (_setjmp(caller_)) {
      __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
      return;
    }
    [[maybe_unused]] const auto bytes = stack();
    __sanitizer_start_switch_fiber(nullptr, bytes.data(), bytes.size());
    if (started_) _longjmp(paused_, 1);
    start(entry);
  }

  void pause() {
    if (!_setjmp(paused_)) {
      __sanitizer_start_switch_fiber(nullptr, caller_stack_, caller_stack_bytes_);
      _longjmp(caller_, 1);
    }
    arrive();
  }

  // The first thing that `entry` calls.
  void arrive() { __sanitizer_finish_switch_fiber(nullptr, &caller_stack_, &caller_stack_bytes_); }

  std::span<char> stack() {
    if (!stack_) stack_.reset(new char[kStackBytes]);
    return {stack_.get(), kStackBytes};
  }

  // Abandons whatever it was doing.
  void reset() { started_ = false; }

 private:
  static constexpr size_t kStackBytes = 128 * 1024;

  __attribute__((noinline)) void start(void (*entry)()) {
    static ucontext_t context;
    __asan_unpoison_memory_region(stack_.get(), kStackBytes);
    started_ = true;
    getcontext(&context);
    context.uc_stack.ss_sp = stack_.get(), context.uc_stack.ss_size = kStackBytes;
    makecontext(&context, entry, 0);
    setcontext(&context);
  }

  static inline jmp_buf caller_;
  static inline const void* caller_stack_;
  static inline size_t caller_stack_bytes_;
  jmp_buf paused_;
  bool started_ = false;
  std::unique_ptr<char[]> stack_;
};

}  // namespace emulator
