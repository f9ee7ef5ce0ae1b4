// Which x86 variants a CPU and its operating system can run.
#pragma once

#include <string>
#include <vector>

#include "runtime/op.h"

namespace cb {

// What CPUID answers, by leaf and register, and the register state that XGETBV says is saved.
struct X86Features {
  uint32_t leaf1_ecx, leaf7_ebx, leaf7_ecx, leaf7_edx, leaf7_1_eax, saved_state;
};

// Best first, without generic. `permit_tiles` is called only if all else for AMX is there.
CB_EXPORT std::vector<std::string> x86_variants(const X86Features& cpu, bool (*permit_tiles)());

// The same for this CPU. None on other architectures.
std::vector<std::string> cpuid_variants();

// Whether a core reads memory fastest as one stream that bypasses its caches. A Zen 5 gains up to
// a third from that, where a Zen 4 reads a third more from four streams.
CB_EXPORT extern const bool reads_one_stream_best;

}  // namespace cb
