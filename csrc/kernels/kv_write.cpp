// Stores each token's key and value in its slot of the cache. A negative slot is skipped.
#include "kernels/kv_cache.h"

namespace cb {
namespace {

enum { kKey, kValue, kSlots, kCache };

void check(Op& op) {
  const Tensor& key = op.need_lines(kKey, "key", kFloats, 3);
  op.require(op.need_lines(kValue, "value", kFloats, 3).same_shape(key),
             "key and value must have one shape");
  op.require(op.need(kSlots, "slots", kIndices, 1).width() == key.shape[0],
             "each token needs one slot");
  op.require(need_cache(op, kCache, key.width()).shape[1] == key.shape[1],
             "the cache must have as many heads as key");
}

template <class T>
void write_token(const Op& op, const KvCache<T>& cache, int64_t row, int64_t slot) {
  const int64_t block = slot / cache.block_size, token = slot % cache.block_size;
  T line[kMaxHeadSize];
  const auto convert = [&](const Tensor& from, int64_t head) {
    with_float_type(from.dtype, [&](auto type) {
      map(cache.head_size, same, line,
          from.as<decltype(type)>() + row * from.stride[0] + head * from.stride[1]);
    });
  };
  for (int64_t head = 0; head < cache.tensor.shape[1]; ++head) {
    T* page = cache.page(block, head);
    convert(op.tensors[kKey], head);
    T* keys = cache.keys(page, token) + panel_slot<T>(token % kPanel);
    for (int64_t d = 0; d < cache.head_size; ++d) keys[d * kPanel] = line[d];
    convert(op.tensors[kValue], head);
    for (int64_t p = 0; p < cache.value_panels; ++p) {
      T* values = cache.values(page, token) + p * cache.value_panel_stride();
      CB_UNROLL
      for (int i = 0; i < kPanel; ++i) values[panel_slot<T>(i)] = line[p * kPanel + i];
    }
    std::copy_n(line + cache.value_panels * kPanel, cache.rest, cache.rest_of_values(page, token));
  }
}

void run(const Op& op, Team& team, int64_t begin, int64_t end) {
  const Tensor& slots = op.tensors[kSlots];
  with_float_type(op.tensors[kCache].dtype, [&](auto type) {
    const KvCache<decltype(type)> cache(op.tensors[kCache]);
    for (int64_t row = begin; row < end; ++row) {
      const int64_t slot = slots.index(row * slots.step());
      if (slot >= cache.tensor.shape[0] * cache.block_size)
        return team.fail("write_kv: a slot lies outside the cache");
      if (slot >= 0) write_token(op, cache, row, slot);
    }
  });
}

const Register write_kv({"write_kv", 1 << kCache, 3, check, nullptr, run});

}  // namespace
}  // namespace cb
