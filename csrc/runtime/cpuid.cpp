#include "runtime/cpuid.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace cb {
namespace {

template <class... Bits>
constexpr bool has(uint32_t word, Bits... bits) {
  return ((word >> bits & 1) && ...);
}

// The bits are spelled out because older compilers lack some of their names.
enum Leaf1Ecx { kFma = 12, kOsXsave = 27, kAvx = 28, kF16c = 29 };
enum Leaf7Ebx { kAvx2 = 5, kAvx512F = 16, kAvx512Dq = 17, kAvx512Bw = 30, kAvx512Vl = 31 };
enum Leaf7Ecx { kAvx512Vnni = 11 };
enum Leaf7Edx { kAmxBf16 = 22, kAmxTile = 24, kAmxInt8 = 25 };
enum Leaf71Eax { kAvxVnni = 4, kAvx512Bf16 = 5 };
enum State { kXmm = 1, kYmm, kMasks = 5, kZmmHalves, kZmmHigh, kTileShapes = 17, kTileData };

}  // namespace

std::vector<std::string> x86_variants(const X86Features& cpu, bool (*permit_tiles)()) {
  const bool avx2 = has(cpu.leaf1_ecx, kAvx, kFma, kF16c) && has(cpu.leaf7_ebx, kAvx2) &&
                    has(cpu.saved_state, kXmm, kYmm);
  const bool avx512 = avx2 && has(cpu.leaf7_ebx, kAvx512F, kAvx512Dq, kAvx512Bw, kAvx512Vl) &&
                      has(cpu.saved_state, kMasks, kZmmHalves, kZmmHigh);
  const bool vnni = avx512 && has(cpu.leaf7_ecx, kAvx512Vnni);
  const bool tiles = vnni && has(cpu.leaf7_edx, kAmxTile, kAmxInt8, kAmxBf16) &&
                     has(cpu.saved_state, kTileShapes, kTileData);
  std::vector<std::string> names;
  if (tiles && permit_tiles()) names.push_back("amx");
  if (vnni && has(cpu.leaf7_1_eax, kAvx512Bf16)) names.push_back("avx512_bf16");
  if (vnni) names.push_back("avx512_vnni");
  if (avx512) names.push_back("avx512");
  if (avx2 && has(cpu.leaf7_1_eax, kAvxVnni)) names.push_back("avx_vnni");
  if (avx2) names.push_back("avx2");
  return names;
}

#if defined(__x86_64__)

std::vector<std::string> cpuid_variants() {
  X86Features cpu = {};
  unsigned subleaves = 0, unused;
  __get_cpuid(1, &unused, &unused, &cpu.leaf1_ecx, &unused);
  __get_cpuid_count(7, 0, &subleaves, &cpu.leaf7_ebx, &cpu.leaf7_ecx, &cpu.leaf7_edx);
  if (subleaves >= 1) __get_cpuid_count(7, 1, &cpu.leaf7_1_eax, &unused, &unused, &unused);
  // Without OSXSAVE, XGETBV is itself an illegal instruction.
  if (has(cpu.leaf1_ecx, kOsXsave))
    asm volatile("xgetbv" : "=a"(cpu.saved_state), "=d"(unused) : "c"(0));
#ifdef CB_EMULATED
  // The model adds everything to AVX2.
  if (x86_variants(cpu, [] { return false; }).empty()) return {};
  return x86_variants({~0u, ~0u, ~0u, ~0u, ~0u, ~0u}, [] { return true; });
#else
  // Linux lends the tiles to a process only on request. Before 5.16, and in some sandboxes, it
  // refuses.
  constexpr int kRequestPermission = 0x1023;
  return x86_variants(cpu,
                      [] { return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0; });
#endif
}

const bool reads_one_stream_best = [] {
  constexpr unsigned kZen5 = 0x1a;
  unsigned vendor = 0, version = 0, unused;
  __get_cpuid(0, &unused, &vendor, &unused, &unused);
  __get_cpuid(1, &version, &unused, &unused, &unused);
  return vendor == signature_AMD_ebx && (version >> 8 & 0xf) + (version >> 20 & 0xff) >= kZen5;
}();

#else

std::vector<std::string> cpuid_variants() { return {}; }

const bool reads_one_stream_best = false;

#endif

}  // namespace cb
