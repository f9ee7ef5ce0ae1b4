// The layout of the KV cache, a tensor [blocks, KV heads, block size, key size + value size].
//
// The page of one block and head holds the keys and then the values, both as panels, so that
// attention is two products of the kind in panel.h:
//   keys    [tokens / kPanel][key size][kPanel]       a lane is a token
//   values  [value size / kPanel][tokens][kPanel]     a lane is a dimension
// Value dimensions beyond the last whole panel follow, as plain [tokens][the rest].
//
// A latent cache is only as wide as its keys, and a value is the start of its key.
//
// A cache of bytes is 4 wider. Its pages end in a bfloat16 scale for each key, and then each value.
// In a latent one, a value has the scale of its key.
//
// A cache of int8 or bfloat16 may have the panels of short_product.h, in which a lane is two
// dimensions of a key, or two tokens of a value.
#pragma once

#include "kernels/byte_codes.h"
#include "kernels/half_product.h"
#include "kernels/short_product.h"

namespace cb {

// Mirrored in kernels/attention.py.
constexpr int64_t kBlockMultiple = 32, kMaxHeadSize = 576, kScaleBytes = 2 * sizeof(BF16);
enum CacheCode { kCacheE4M3, kCacheE5M2, kCacheInt8 };
static_assert(kBlockMultiple % kPanel == 0);

template <class T>
struct KvCache {
  static constexpr bool kCoded = sizeof(T) == 1, kFloat8 = std::is_same_v<T, Float8>;
  static constexpr bool kShorts = kHasShortProducts && std::is_same_v<T, int8_t>;
  static constexpr bool kHalves = kMayHaveHalfProducts && std::is_same_v<T, BF16>;

  KvCache(const Tensor& cache, int64_t key_size, int64_t value_size, ByteCode code = {})
      : tensor(cache),
        code(code),
        block_size(cache.shape[2]),
        key_size(key_size),
        value_size(value_size),
        value_panels(value_size / kPanel),
        rest(value_size % kPanel),
        latent(cache.width() == key_size + kCoded * kScaleBytes),
        paired((kShorts || (kHalves && has_half_products())) && !latent && key_size % 2 == 0) {}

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

  BF16* scales(T* page, bool of_values) const {
    return reinterpret_cast<BF16*>(page + block_size * (tensor.width() - kScaleBytes)) +
           of_values * block_size;
  }

  // Stores one head of one row of key and value, which are [rows, KV heads, size].
  void write(int64_t slot, const Tensor& key, const Tensor& value, int64_t row,
             int64_t head) const {
    const int64_t token = slot % block_size;
    T* const target = page(slot / block_size, head);
    T line[kMaxHeadSize];
    const auto convert = [&](const Tensor& from, bool is_value) {
      with_float_type(from.dtype, [&](auto type) {
        const auto* source =
            from.as<decltype(type)>() + row * from.stride[0] + head * from.stride[1];
        if constexpr (kCoded)
          scales(target, is_value)[token] = encode(source, from.width(), line);
        else
          map(from.width(), same, line, source);
      });
    };
    convert(key, false);
    const bool in_pairs = (kShorts || kHalves) && paired;
    T* to = keys(target, token) + (in_pairs ? token % kPanel * 2 : panel_slot<T>(token % kPanel));
    for (int64_t d = 0, size = key_size; d < size; ++d)
      to[in_pairs ? d / 2 * 2 * kPanel + d % 2 : d * kPanel] = line[d];
    if (latent) return;
    convert(value, true);
    for (int64_t p = 0; p < value_panels; ++p) {
      to = values(target, token) - in_pairs * (token % 2) * (kPanel - 1) + p * value_panel_stride();
      CB_UNROLL
      for (int i = 0; i < kPanel; ++i)
        to[in_pairs ? 2 * i : panel_slot<T>(i)] = line[p * kPanel + i];
    }
    std::copy_n(line + value_panels * kPanel, rest, rest_of_values(target, token));
  }

  // Returns the scale, which is not finite if any value is not.
  template <class From>
  BF16 encode(const From* from, int64_t count, T* to) const {
    I largest = {};
    for (int64_t i = 0; i < count; i += kLanes)
      largest = larger(largest, I(abs(load_some(from + i, count - i))));
    BF16 scale[kLanes];
    store(scale, splat(largest_of(largest) / (kFloat8 ? code.largest : 127)));
    const F step = load(scale);
    for (int64_t i = 0; i < count; i += kLanes) {
      F scaled = load_some(from + i, count - i) / step;
      scaled = scaled == scaled ? scaled : F{};
      store_ints(reinterpret_cast<int8_t*>(to + i),
                 kFloat8 ? code.encode(scaled) : round_to_int(clamp(scaled, -127, 127)));
    }
    return scale[0];
  }

  const Tensor& tensor;
  ByteCode code;
  int64_t block_size, key_size, value_size, value_panels, rest;
  bool latent, paired;
};

// Calls body(KvCache). `code` is a CacheCode, for a cache of bytes.
template <class Body>
void with_cache(const Tensor& cache, int64_t key_size, int64_t value_size, int64_t code,
                Body&& body) {
  if (cache.dtype == Dtype::u8 && code == kCacheInt8)
    return body(KvCache<int8_t>(cache, key_size, value_size));
  if (cache.dtype == Dtype::u8)
    return body(KvCache<Float8>(cache, key_size, value_size, code == kCacheE4M3 ? kE4M3 : kE5M2));
  with_float_type(cache.dtype,
                  [&](auto type) { body(KvCache<decltype(type)>(cache, key_size, value_size)); });
}

inline void check_head_sizes(const Op& op, int64_t key_size, int64_t value_size) {
  op.require(std::min(key_size, value_size) >= 1 && std::max(key_size, value_size) <= kMaxHeadSize,
             "the head size must be 1 to 576");
}

inline const Tensor& need_cache(const Op& op, int i, int64_t key_size, int64_t value_size,
                                int64_t code) {
  const Tensor& cache = op.need(i, "the cache", kFloats | only(Dtype::u8), 4);
  check_head_sizes(op, key_size, value_size);
  const bool coded = cache.dtype == Dtype::u8;
  const int64_t width = cache.width() - coded * kScaleBytes;
  op.require(cache.shape[1] > 0 &&
                 (width == key_size + value_size || (width == key_size && value_size <= key_size)),
             "the cache must be [blocks, KV heads, block size, key size + value size]");
  const bool aligned = (uintptr_t(cache.data) | cache.stride[0] | cache.stride[1]) % 2 == 0;
  op.require(!coded || (aligned && uint64_t(code) <= kCacheInt8),
             "a cache of bytes needs a known code, and pages at even addresses");
  op.require(cache.shape[2] > 0 && cache.shape[2] % kBlockMultiple == 0,
             "the block size must be a multiple of 32");
  op.require(cache.dense(2), "each page of the cache must be contiguous");
  return cache;
}

}  // namespace cb
