#include "runtime/hwcap.h"

#include <sys/auxv.h>

namespace cb {
namespace {

// The bits that a variant needs in AT_HWCAP and AT_HWCAP2.
struct Needs {
  const char* variant;
  unsigned long first, second;
};

// The bits are spelled out because older C libraries lack some of their names.
std::vector<Needs> candidates() {
#if defined(__aarch64__)
  constexpr unsigned long kAsimd = 1 << 1, kDotProduct = 1 << 20;
  constexpr unsigned long kI8mm = 1 << 13, kBf16 = 1 << 14;
  return {{"i8mm", kAsimd | kDotProduct, kI8mm | kBf16},
          {"dotprod", kAsimd | kDotProduct, 0},
          {"neon", kAsimd, 0}};
#elif defined(__powerpc64__)
  constexpr unsigned long kVsx = 0x80;
  constexpr unsigned long kIsa207 = 0x80000000, kIsa30 = 0x800000, kIsa31 = 0x40000, kMma = 0x20000;
  return {{"mma", kVsx, kIsa31 | kMma}, {"vsx3", kVsx, kIsa30}, {"vsx", kVsx, kIsa207}};
#else
  return {};
#endif
}

}  // namespace

std::vector<std::string> hwcap_variants() {
  const unsigned long first = getauxval(AT_HWCAP), second = getauxval(AT_HWCAP2);
  std::vector<std::string> names;
  for (const Needs& needs : candidates())
    if (!(needs.first & ~first) && !(needs.second & ~second)) names.push_back(needs.variant);
  return names;
}

}  // namespace cb
