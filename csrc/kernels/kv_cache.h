// The layout of the KV cache, a tensor [blocks, KV heads, block size, key size + value size].
//
// The page of one block and head holds the keys and then the values, both as panels, so that
// attention is two products of the kind in panel.h:
//   keys    [tokens / kPanel][key size][kPanel]       a lane is a token
//   values  [value size / kPanel][tokens][kPanel]     a lane is a dimension
// Value dimensions beyond the last whole panel follow, as plain [tokens][the rest].
//
// A latent cache is only as wide as its keys, and a value is the start of its key.
#pragma once

#include "kernels/panel.h"

namespace cb {

// Mirrored by BLOCK_MULTIPLE and MAX_HEAD_SIZE in kernels/attention.py.
constexpr int64_t kBlockMultiple = 32, kMaxHeadSize = 576;
static_assert(kBlockMultiple % kPanel == 0);

template <class T>
struct KvCache {
  KvCache(const Tensor& cache, int64_t key_size, int64_t value_size)
      : tensor(cache),
        block_size(cache.shape[2]),
        key_size(key_size),
        value_size(value_size),
        value_panels(value_size / kPanel),
        rest(value_size % kPanel),
        latent(cache.width() == key_size) {}

  T* page(int64_t block, int64_t head) const {
    return tensor.as<T>() + block * tensor.stride[0] + head * tensor.stride[1];
  }
  // Of the panel that `token` is in.
  T* keys(T* page, int64_t token) const { return page + token / kPanel * kPanel * key_size; }
  T* values(T* page, int64_t token) const { return page + block_size * key_size + token * kPanel; }
  int64_t value_panel_stride() const { return block_size * kPanel; }
  T* rest_of_values(T* page, int64_t token) const {
    return values(page, 0) + value_panels * value_panel_stride() + token * rest;
  }

  // Stores one head of one row of key and value, which are [rows, KV heads, size].
  void write(int64_t slot, const Tensor& key, const Tensor& value, int64_t row,
             int64_t head) const {
    T line[kMaxHeadSize];
    const auto convert = [&](const Tensor& from) {
      with_float_type(from.dtype, [&](auto type) {
        map(from.width(), same, line,
            from.as<decltype(type)>() + row * from.stride[0] + head * from.stride[1]);
      });
    };
    const int64_t token = slot % block_size;
    T* const target = page(slot / block_size, head);
    convert(key);
    T* to = keys(target, token) + panel_slot<T>(token % kPanel);
    for (int64_t d = 0, size = key_size; d < size; ++d) to[d * kPanel] = line[d];
    if (latent) return;
    convert(value);
    for (int64_t p = 0; p < value_panels; ++p) {
      to = values(target, token) + p * value_panel_stride();
      CB_UNROLL
      for (int i = 0; i < kPanel; ++i) to[panel_slot<T>(i)] = line[p * kPanel + i];
    }
    std::copy_n(line + value_panels * kPanel, rest, rest_of_values(target, token));
  }

  const Tensor& tensor;
  int64_t block_size, key_size, value_size, value_panels, rest;
  bool latent;
};

inline void check_head_sizes(const Op& op, int64_t key_size, int64_t value_size) {
  op.require(std::min(key_size, value_size) >= 1 && std::max(key_size, value_size) <= kMaxHeadSize,
             "the head size must be 1 to 576");
}

inline const Tensor& need_cache(const Op& op, int i, int64_t key_size, int64_t value_size) {
  const Tensor& cache = op.need(i, "the cache", kFloats, 4);
  check_head_sizes(op, key_size, value_size);
  const bool latent = cache.width() == key_size && value_size <= key_size;
  op.require(cache.shape[1] > 0 && (latent || cache.width() == key_size + value_size),
             "the cache must be [blocks, KV heads, block size, key size + value size]");
  op.require(cache.shape[2] > 0 && cache.shape[2] % kBlockMultiple == 0,
             "the block size must be a multiple of 32");
  op.require(cache.dense(2), "each page of the cache must be contiguous");
  return cache;
}

}  // namespace cb
