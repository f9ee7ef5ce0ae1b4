// The layout of the KV cache, a tensor [blocks, KV heads, block size, 2 * head size].
//
// The page of one block and head holds the keys and then the values, both as panels, so that
// attention is two products of the kind in panel.h:
//   keys    [tokens / kPanel][head size][kPanel]     a lane is a token
//   values  [head size / kPanel][tokens][kPanel]     a lane is a dimension
// Value dimensions beyond the last whole panel follow, as plain [tokens][the rest].
#pragma once

#include "kernels/panel.h"

namespace cb {

// Mirrored by BLOCK_MULTIPLE and MAX_HEAD_SIZE in kernels/attention.py.
constexpr int64_t kBlockMultiple = 32, kMaxHeadSize = 512;
static_assert(kBlockMultiple % kPanel == 0);

template <class T>
struct KvCache {
  explicit KvCache(const Tensor& cache)
      : tensor(cache),
        block_size(cache.shape[2]),
        head_size(cache.shape[3] / 2),
        value_panels(head_size / kPanel),
        rest(head_size % kPanel) {}

  T* page(int64_t block, int64_t head) const {
    return tensor.as<T>() + block * tensor.stride[0] + head * tensor.stride[1];
  }
  // Of the panel that `token` is in.
  T* keys(T* page, int64_t token) const { return page + token / kPanel * kPanel * head_size; }
  T* values(T* page, int64_t token) const { return page + block_size * head_size + token * kPanel; }
  int64_t value_panel_stride() const { return block_size * kPanel; }
  T* rest_of_values(T* page, int64_t token) const {
    return values(page, 0) + value_panels * value_panel_stride() + token * rest;
  }

  const Tensor& tensor;
  int64_t block_size, head_size, value_panels, rest;
};

inline const Tensor& need_cache(const Op& op, int i, int64_t head_size) {
  const Tensor& cache = op.need(i, "the cache", kFloats, 4);
  op.require(head_size >= 1 && head_size <= kMaxHeadSize, "the head size must be 1 to 512");
  op.require(cache.shape[1] > 0 && cache.width() == 2 * head_size,
             "the cache must be [blocks, KV heads, block size, 2 * head size]");
  op.require(cache.shape[2] > 0 && cache.shape[2] % kBlockMultiple == 0,
             "the block size must be a multiple of 32");
  op.require(cache.dense(2), "each page of the cache must be contiguous");
  return cache;
}

}  // namespace cb
