#pragma once

#include <ucontext.h>

#include <cstddef>
#include <memory>

namespace lockstep::gpu::emulator {

/// A function with its own stack, which runs only between resume() and its next suspend(). It never
/// returns, and start() abandons whatever was on the stack.
class Fiber {
 public:
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__)
  // swapcontext() makes a system call, which would be most of the emulator's time.
  void start(void (*entry)(), int number) {
    // Stacks that all start alike would share a few sets of the cache.
    void** top = reinterpret_cast<void**>(stack_.get() + kStackBytes - number % 64 * 320) - 1;
    *top = nullptr;  // The entry's return address, where backtraces end.
    inside_ = {static_cast<void*>(top), nullptr, reinterpret_cast<void*>(entry)};
  }
#else
  void start(void (*entry)(), int /*number*/) {
    getcontext(&inside_);
    inside_.uc_stack = {.ss_sp = stack_.get(), .ss_flags = 0, .ss_size = kStackBytes};
    makecontext(&inside_, entry, 0);
  }
#endif

  void resume() { jump(&outside_, &inside_); }
  void suspend() { jump(&inside_, &outside_); }

 private:
  static constexpr size_t kStackBytes = 96 * 1024;

#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__)
  struct Context {
    void* stack;
    void* frame;
    void* instruction;
  };

  // As a real call, it may lose all the registers that the compiler is not told of.
  [[gnu::noipa, gnu::noinline]] static void jump(Context* from, Context* to) {
    asm volatile(
        "lea 1f(%%rip), %%rax\n"
        "mov %%rsp, (%0)\n mov %%rbp, 8(%0)\n mov %%rax, 16(%0)\n"
        "mov (%1), %%rsp\n mov 8(%1), %%rbp\n jmp *16(%1)\n"
        "1:"
        : "+D"(from), "+S"(to)
        :
        : "rax", "rbx", "r12", "r13", "r14", "r15", "memory", "cc");
  }
#else
  using Context = ucontext_t;

  static void jump(Context* from, Context* to) { swapcontext(from, to); }
#endif

  std::unique_ptr<std::byte[]> stack_ = std::make_unique_for_overwrite<std::byte[]>(kStackBytes);
  Context inside_{};
  Context outside_{};
};

}  // namespace lockstep::gpu::emulator
