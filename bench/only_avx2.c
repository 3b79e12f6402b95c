// Hides AVX-512 and VNNI from every library of one process, so that all take their kernels for plain AVX2.
//
//   cc -O2 -shared -fPIC bench/only_avx2.c -o /tmp/only_avx2.so
//   LD_PRELOAD=/tmp/only_avx2.so pytest -p no:faulthandler ...
//
// It needs Linux and `cpuid_fault` in /proc/cpuinfo. Each cpuid instruction then raises SIGSEGV, which is answered here.
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

static void answer_cpuid(int number, siginfo_t* info, void* context) {
  greg_t* registers = ((ucontext_t*)context)->uc_mcontext.gregs;
  const unsigned char* instruction = (const unsigned char*)registers[REG_RIP];
  if (instruction[0] != 0x0f || instruction[1] != 0xa2) {  // a real fault, which now happens again
    signal(SIGSEGV, SIG_DFL);
    return;
  }
  const unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX];
  unsigned eax, ebx, ecx, edx;
  syscall(SYS_arch_prctl, ARCH_SET_CPUID, 1);
  __cpuid_count(leaf, subleaf, eax, ebx, ecx, edx);
  syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0);
  if (leaf == 7 && subleaf == 0) {  // the bits of AVX-512's extensions, and of AMX
    ebx &= ~0xdc230000u;
    ecx &= ~0x00005842u;
    edx &= ~0x03c0010cu;
  }
  if (leaf == 7 && subleaf == 1) {  // AVX-VNNI and AVX-512 BF16, and all that came after them
    eax &= ~0x30u;
    edx = 0;
  }
  registers[REG_RAX] = eax;
  registers[REG_RBX] = ebx;
  registers[REG_RCX] = ecx;
  registers[REG_RDX] = edx;
  registers[REG_RIP] += 2;
}

__attribute__((constructor)) static void start(void) {
  const struct sigaction action = {.sa_sigaction = answer_cpuid, .sa_flags = SA_SIGINFO};
  sigaction(SIGSEGV, &action, NULL);
  if (syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0)) {
    perror("this machine cannot make cpuid fault");
    exit(1);
  }
}
