// Applies a grammar's verdict: one bit per token, clear for those that may not come next.
#include "kernels/sampling_row.h"

namespace cb {
namespace {

enum { kLogits, kMasks, kMaskOfRow };

constexpr int kBits = 32;

void check_mask(Op& op) {
  const Tensor& logits = need_logits(op);
  op.need_lines(kMasks, "masks", only(Dtype::i32), 2);
  op.require(op.need_lines(kMaskOfRow, "mask_of_row", kIndices, 1).width() == logits.shape[0],
             "mask_of_row needs an element for each row of logits");
}

void run_mask(const Op& op, Team& team, Part part) {
  const Tensor &logits = op.tensors[kLogits], &masks = op.tensors[kMasks];
  const U lane_bits = (U{} + 1) << U(lane_numbers());
  for (int64_t i = part.rows.begin; i < part.rows.end; ++i) {
    const int64_t mask = op.tensors[kMaskOfRow].index(i);
    if (mask >= masks.shape[0]) team.fail("mask_logits: a mask index is out of range");
    if (mask < 0 || mask >= masks.shape[0]) continue;
    const auto* words = reinterpret_cast<const uint32_t*>(masks.row(mask));
    auto* values = reinterpret_cast<float*>(logits.row(i));
    for (int64_t token = 0; token < logits.width(); token += kLanes) {
      // A head may be padded beyond the tokens that the grammar knows.
      const uint32_t word = token / kBits < masks.width() ? words[token / kBits] : 0;
      const I allowed = (lane_bits & (word >> token % kBits)) != 0;
      const int64_t left = logits.width() - token;
      const F x = load_some(values + token, left);
      store_some(values + token, allowed ? x : splat(-kInfinity), left);
    }
  }
}

const Register mask_logits({"mask_logits", 1 << kLogits, 1, check_mask, nullptr, run_mask});

}  // namespace
}  // namespace cb
