// Switching between stacks. swapcontext makes a system call each time, so x86-64 has a faster
// switch of its own; define CUDASIM_UCONTEXT to use the portable one there too.
#pragma once

#include <cstddef>

#if defined(__x86_64__) && !defined(CUDASIM_UCONTEXT)

// Pushes the callee-saved registers, changes stacks and pops the other side's.
extern "C" void cudasim_switch_stack(void** save, void* resume);
asm(R"(
  .pushsection .text
  .globl cudasim_switch_stack
  .hidden cudasim_switch_stack
  .type cudasim_switch_stack, @function
cudasim_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace simt {

class Context {
 public:
  void prepare(char* stack, size_t size, void (*entry)()) {
    constexpr int kSavedRegisters = 6;
    void** top = reinterpret_cast<void**>(stack + size);
    top[-1] = nullptr;  // where entry's return address would be, as the ABI's alignment expects
    top[-2] = reinterpret_cast<void*>(entry);
    stack_pointer_ = top - 2 - kSavedRegisters;
  }
  void switch_to(Context& other) { cudasim_switch_stack(&stack_pointer_, other.stack_pointer_); }

 private:
  void* stack_pointer_;
};

}  // namespace simt

#else

#include <ucontext.h>

namespace simt {

class Context {
 public:
  void prepare(char* stack, size_t size, void (*entry)()) {
    getcontext(&context_);
    context_.uc_stack.ss_sp = stack;
    context_.uc_stack.ss_size = size;
    context_.uc_link = nullptr;
    makecontext(&context_, entry, 0);
  }
  void switch_to(Context& other) { swapcontext(&context_, &other.context_); }

 private:
  ucontext_t context_;
};

}  // namespace simt

#endif
