// Runs the AArch64 machine code of the neon level in Unicorn, which is QEMU as a library.
// The guest sees this process's memory at the same addresses, and both ABIs lay out kernels.h alike.
#include <elf.h>
#include <sys/mman.h>
#include <unicorn/unicorn.h>

#include <bit>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <mutex>
#include <type_traits>
#include <utility>

#include "kernels.h"
#include "processor_features.h"

namespace {

using fastvqa::Kernels;

constexpr uint64_t kCode = 0x7000000000;  // where build.py links the program
constexpr uint64_t kCodeSize = 16 << 20;  // the stack is as large, and lies above it
constexpr uint64_t kReturn = kCode + kCodeSize / 2;
constexpr uint64_t kChunk = 1 << 30;         // of this process's memory, which is mapped as the guest reaches it
constexpr uint64_t kHwcapAsimddp = 1 << 20;  // Linux's bit for sdot

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "tests/emulated/arm.cpp: %s\n", what);
  std::abort();
}

uint64_t get(uc_engine* cpu, int name) {
  uint64_t value = 0;
  uc_reg_read(cpu, name, &value);
  return value;
}

void set(uc_engine* cpu, int name, uint64_t value) { uc_reg_write(cpu, name, &value); }

bool map_chunk(uc_engine* cpu, uc_mem_type, uint64_t address, int, int64_t, void*) {
  address -= address % kChunk;
  return !uc_mem_map_ptr(cpu, address, kChunk, UC_PROT_READ | UC_PROT_WRITE, reinterpret_cast<void*>(address));
}

// Carries out a call to a library function, numbered as in arm_library.s.
void serve(uc_engine* cpu, uint32_t interrupt, void*) {
  require(interrupt == 2, "the guest faulted, as on an instruction that this processor lacks");
  const uint64_t a = get(cpu, UC_ARM64_REG_X0), b = get(cpu, UC_ARM64_REG_X1), c = get(cpu, UC_ARM64_REG_X2);
  const float x = std::bit_cast<float>(uint32_t(get(cpu, UC_ARM64_REG_S0)));
  switch (get(cpu, UC_ARM64_REG_X8)) {
    case 0: std::memcpy((void*)a, (void*)b, c); break;
    case 1: std::memset((void*)a, b, c); break;
    case 2: set(cpu, UC_ARM64_REG_S0, std::bit_cast<uint32_t>(std::log(x))); break;
    case 3: set(cpu, UC_ARM64_REG_X0, (uint64_t)::operator new(a, std::align_val_t(b))); break;
    case 4: ::operator delete((void*)a, std::align_val_t(b)); break;
    case 5: set(cpu, UC_ARM64_REG_X0, a == AT_HWCAP && emulated::has("sdot") ? kHwcapAsimddp : 0); break;
    default: require(false, "the guest threw");
  }
}

class Guest {
 public:
  uint64_t find_levels;  // the program's entry point
  const Kernels* kernels = nullptr;

  Guest() {
    char* code = (char*)mmap((void*)kCode, 2 * kCodeSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(code == (char*)kCode, "the program's address is taken");
    std::ifstream file(std::getenv("EMULATED_ARM_PROGRAM"));
    Elf64_Ehdr header;
    Elf64_Phdr segment;  // `ld -N` makes only one
    file.read((char*)&header, sizeof header).read((char*)&segment, sizeof segment);
    require(file && file.seekg(segment.p_offset).read((char*)segment.p_vaddr, segment.p_filesz),
            "cannot read the program");
    find_levels = header.e_entry;

    require(!uc_open(UC_ARCH_ARM64, UC_MODE_ARM, &cpu_), "Unicorn lacks AArch64");
    uc_ctl_set_cpu_model(cpu_, emulated::has("sdot") ? UC_CPU_ARM64_MAX : UC_CPU_ARM64_A72);
    uc_mem_map_ptr(cpu_, kCode, kCodeSize, UC_PROT_ALL, code);
    uc_mem_map_ptr(cpu_, kCode + kCodeSize, kCodeSize, UC_PROT_READ | UC_PROT_WRITE, code + kCodeSize);
    uc_hook hook;
    uc_hook_add(cpu_, &hook, UC_HOOK_MEM_UNMAPPED, (void*)map_chunk, nullptr, 1, 0);
    uc_hook_add(cpu_, &hook, UC_HOOK_INTR, (void*)serve, nullptr, 1, 0);
    set(cpu_, UC_ARM64_REG_CPACR_EL1, 3 << 20);  // turns the vector unit on
  }

  // Calls a function whose every parameter takes one register, and returns what it leaves in the first.
  uint64_t call(uint64_t function, std::initializer_list<uint64_t> arguments) {
    const std::lock_guard lock(turn_);
    int name = UC_ARM64_REG_X0;
    for (const uint64_t argument : arguments) set(cpu_, name++, argument);
    set(cpu_, UC_ARM64_REG_SP, kCode + 2 * kCodeSize);
    set(cpu_, UC_ARM64_REG_LR, kReturn);
    const uc_err error = uc_emu_start(cpu_, function, kReturn, 0, 0);
    require(!error, uc_strerror(error));
    return get(cpu_, UC_ARM64_REG_X0);
  }

 private:
  uc_engine* cpu_;
  std::mutex turn_;
};

Guest& guest() {
  static Guest only;
  return only;
}

// Converts to a kernel of any signature, which calls the guest's kernel in this word of its table.
template <size_t Index>
struct Forward {
  template <class Parameter>
  static uint64_t in_register(Parameter argument) {
    if constexpr (std::is_reference_v<Parameter>) return (uint64_t)&argument;
    else return (uint64_t)argument;
  }

  template <class... Parameter>
  static void call(Parameter... arguments) {
    guest().call(reinterpret_cast<const uint64_t*>(guest().kernels)[Index], {in_register<Parameter>(arguments)...});
  }

  template <class... Parameter>
  using Kernel = void (*)(Parameter...);
  template <class... Parameter>
  operator Kernel<Parameter...>() const {
    return call<Parameter...>;
  }
};

// The table's first two words are its name and its panel's width.
template <size_t... I>
Kernels forwarding_table(std::index_sequence<I...>) {
  return {guest().kernels->name, guest().kernels->panel, Forward<I + 2>{}...};
}

}  // namespace

namespace fastvqa {

int find_x86_levels(Level* found);

int find_levels(Level* found) {
  if (!emulated::has("arm")) return find_x86_levels(found);
  require(uint32_t(guest().call(guest().find_levels, {(uint64_t)found})) == 1, "ARM has one level");
  guest().kernels = found->kernels;
  static const Kernels table = forwarding_table(std::make_index_sequence<sizeof(Kernels) / 8 - 2>{});
  found->kernels = &table;
  return 1;
}

}  // namespace fastvqa
