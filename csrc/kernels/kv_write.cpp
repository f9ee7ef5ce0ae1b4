// Stores each token's key and value in its slot of the cache. A negative slot is skipped.
#include "kernels/kv_cache.h"

namespace cb {
namespace {

enum { kKey, kValue, kSlots, kCache };

// A latent cache takes no values.
int64_t value_size(const Op& op) {
  return op.tensors[op.tensors[kValue].present() ? kValue : kKey].width();
}

void check(Op& op) {
  const Tensor& key = op.need_lines(kKey, "key", kFloats, 3);
  if (op.tensors[kValue].present())
    op.require(same_lines(op.need_lines(kValue, "value", kFloats, 3), key),
               "key and value must have the same tokens and heads");
  op.require(op.need(kSlots, "slots", kIndices, 1).width() == key.shape[0],
             "each token needs one slot");
  const Tensor& cache = need_cache(op, kCache, key.width(), value_size(op), op.ints[0]);
  op.require(cache.shape[1] == key.shape[1], "the cache must have as many heads as key");
  const int64_t width = cache.width() - (cache.dtype == Dtype::u8) * kScaleBytes;
  op.require((width > key.width()) == op.tensors[kValue].present(),
             "values go with a cache that has room for them, and only with that");
  cut_second_dimension(op, 2);
  op.nanoseconds = 2 * key.numel();  // Each value of a key goes to a line of its own.
}

void run(const Op& op, Team& team, Part part) {
  const Tensor &key = op.tensors[kKey], &slots = op.tensors[kSlots];
  with_cache(op.tensors[kCache], key.width(), value_size(op), op.ints[0], [&](const auto& cache) {
    for (int64_t row = part.rows.begin; row < part.rows.end; ++row) {
      const int64_t slot = slots.index(row * slots.step());
      if (slot >= cache.tensor.shape[0] * cache.block_size)
        return team.fail("write_kv: a slot lies outside the cache");
      for (int64_t head = part.places.begin; slot >= 0 && head < part.places.end; ++head)
        cache.write(slot, key, op.tensors[kValue], row, head);
    }
  });
}

// Ints: the code of a cache of bytes.
const Register write_kv({"write_kv", 1 << kCache, 3, check, nullptr, run});

}  // namespace
}  // namespace cb
