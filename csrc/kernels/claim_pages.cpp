// Touches some blocks of a KV cache from the threads that attention gives them to. A page that is
// still uncommitted then lands on their NUMA node. No value changes.
#include "kernels/lines.h"

namespace cb {
namespace {

// A head that several nodes share has its blocks dealt among them, in so many lots.
constexpr int64_t kLots = 16, kSmallestPage = 4096;

void check(Op& op) {
  const Tensor& blocks = op.need(0, "the blocks", kFloats | only(Dtype::u8), 4);
  op.require(blocks.dense(2), "each page of the cache must be contiguous");
}

void run(const Op& op, Team& team) {
  const Tensor& blocks = op.tensors[0];
  const int64_t bytes = blocks.shape[2] * blocks.width() * size_of(blocks.dtype);
  team.for_each(blocks.shape[1] * kLots, [&](int64_t unit) {
    const int64_t first = (unit % kLots + kLots - op.ints[0] % kLots) % kLots;
    for (int64_t block = first; block < blocks.shape[0]; block += kLots) {
      char* page = blocks.at(block * blocks.stride[0] + unit / kLots * blocks.stride[1]);
      // A read would only map the shared page of zeros.
      for (int64_t i = 0; i < bytes; i += kSmallestPage) __atomic_fetch_or(page + i, 0, __ATOMIC_SEQ_CST);
    }
  });
}

// Ints: the number of the first block.
const Register claim_pages({"claim_pages", 1, 0, check, run, nullptr});

}  // namespace
}  // namespace cb
