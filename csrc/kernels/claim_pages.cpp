// Each thread touches its share of some lines: of experts, or of the blocks of a KV cache. A page
// that is still uncommitted then lands on the NUMA node that will read it. No value changes.
#include "kernels/lines.h"

namespace cb {
namespace {

enum { kMemory, kIds };

constexpr int64_t kSmallestPage = 4096;

void check(Op& op) {
  op.need_lines(kMemory, "the memory", only(Dtype::u8), 3);
  op.need_lines(kIds, "ids", kIndices, 1);
}

void run(const Op& op, Team& team) {
  const Tensor &memory = op.tensors[kMemory], &ids = op.tensors[kIds];
  const Range own = Range{0, memory.width()}.share(team.thread(), team.size());
  for (int64_t i = 0; i < ids.width(); ++i) {
    if (ids.index(i) < 0 || ids.index(i) >= memory.shape[1])
      return team.fail("claim_pages: an id lies outside the memory");
    for (int64_t plane = 0; plane < memory.shape[0]; ++plane) {
      char* line = memory.row(plane) + ids.index(i) * memory.stride[1];
      // A page is its first byte's owner's. A read would only map the shared page of zeros.
      const int64_t first = own.begin + -uintptr_t(line + own.begin) % kSmallestPage;
      for (int64_t at = first; at < own.end; at += kSmallestPage)
        __sync_val_compare_and_swap(line + at, 0, 0);
    }
  }
}

const Register claim_pages({"claim_pages", 1 << kMemory, 0, check, run, nullptr});

}  // namespace
}  // namespace cb
