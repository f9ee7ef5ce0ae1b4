// The choice among the x86 variants, for CPUs that qemu cannot play, and the self-check.
#include "runtime/cpuid.h"
#include "runtime/self_check.h"
#include "tests/harness.h"

namespace cb::test {
namespace {

// Only the bits that dispatch reads are meant to be exact.
constexpr X86Features kAlderLake{0x7ffafbff, 0x239ca7eb, 0x98c027bc, 0xfc1cc410, 0x400810, 0x207};
constexpr X86Features kSkylake{0x7ffefbff, 0xd39ffffb, 0x8, 0xbc002400, 0, 0x2ff};
constexpr X86Features kCascadeLake{0x7ffefbff, 0xd39ffffb, 0x808, 0xbc000400, 0, 0x2ff};
constexpr X86Features kZen4{0x7efa320b, 0xf1bf97a9, 0x415fde, 0x10000010, 0x20, 0x2e7};
constexpr X86Features kSapphire{0x7ffefbff, 0xf3bfbffb, 0xbb417fee, 0xffdd4430, 0x1c30, 0x602e7};
// AVX-512 without its byte, word and short forms.
constexpr X86Features kXeonPhi{0x7ff8f3bf, 0x1c0d23ab, 0x1, 0, 0, 0xe7};

bool granted() { return true; }
bool refused() { return false; }

void expect_variants(const X86Features& cpu, const std::string& wanted, bool (*tiles)() = granted) {
  std::string found;
  for (const std::string& name : x86_variants(cpu, tiles))
    found += (found.empty() ? "" : " ") + name;
  describe(found + " for " + wanted);
  expect(found == wanted, "they are the same");
}

const Test generations("each x86 generation gets its variants", [] {
  expect_variants(kAlderLake, "avx_vnni avx2");
  expect_variants(kXeonPhi, "avx2");
  expect_variants(kSkylake, "avx512 avx2");
  expect_variants(kCascadeLake, "avx512_vnni avx512 avx2");
  expect_variants(kZen4, "avx512_bf16 avx512_vnni avx512 avx2");
  expect_variants(kSapphire, "amx avx512_bf16 avx512_vnni avx512 avx_vnni avx2");
});

const Test withheld("registers that the system withholds are not used", [] {
  const auto saving = [](uint32_t state) {
    X86Features cpu = kSapphire;
    cpu.saved_state = state;
    return cpu;
  };
  expect_variants(kSapphire, "avx512_bf16 avx512_vnni avx512 avx_vnni avx2", refused);
  expect_variants(saving(0xe7), "avx512_bf16 avx512_vnni avx512 avx_vnni avx2");
  expect_variants(saving(0x7), "avx_vnni avx2");
  expect_variants(saving(0x3), "");
});

const Test agreement("the self-check passes", [] { self_check(variant_under_test()); });

}  // namespace
}  // namespace cb::test
