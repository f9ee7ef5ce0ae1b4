// Attention for some query rows that share a KV head, over a range of keys, by online softmax.
#pragma once

#include "kernels/kv_cache.h"
#include "kernels/softmax.h"

namespace cb {

// Each key is read once for this many rows, whose queries, scores and sums fit in L1 or L2.
constexpr int kTileQueries = 48;
// Keys are taken this many at a time at most, and never across the edge of a block.
constexpr int64_t kSpan = 64;

struct QueryRow {
  int64_t first_key, last_key;  // It sees the keys from one to the other.
  int64_t position;             // These two are for ALiBi, which subtracts slope * distance.
  float slope;
};

inline void write_scaled(Dtype dtype, char* to, int64_t count, const float* sum, float scale) {
  with_float_type(dtype, [&](auto type) {
    map(count, [&](F x) { return x * scale; }, reinterpret_cast<decltype(type)*>(to), sum);
  });
}

template <class T>
class AttentionTile {
  static constexpr bool kCoded = KvCache<T>::kCoded, kFloat8 = KvCache<T>::kFloat8;
  using Wide = std::conditional_t<kFloat8, F16, T>;

 public:
  // Takes the thread's scratch memory.
  AttentionTile(const KvCache<T>& cache, float soft_cap, Team& team)
      : cache_(cache),
        soft_cap_(soft_cap * kLog2E),
        stride_(round_up(std::max(cache.key_size, cache.value_size), kBlockMultiple)),
        queries_(team.scratch<float>(kTileQueries * (3 * stride_ + kSpan) +
                                     kFloat8 * kSpan * stride_ / 2)),
        sums_(queries_ + kTileQueries * stride_),
        merged_(sums_ + kTileQueries * stride_),
        scores_(merged_ + kTileQueries * stride_),
        widened_(reinterpret_cast<F16*>(scores_ + kTileQueries * kSpan)) {}

  void add_row(const QueryRow& row, Dtype dtype, const char* query, float scale) {
    rows_[count_] = row, rows_[count_].slope *= kLog2E, scale *= kLog2E;
    restart(count_);
    float* to = queries_ + count_++ * stride_;
    if (in_halves()) {  // The scores are scaled instead, so that the query is not rounded again.
      std::fill_n(key_scales_, kSpan / kLanes, splat(scale));
      return write_line(Dtype::bf16, reinterpret_cast<char*>(to), cache_.key_size,
                        read_line(dtype, query, cache_.key_size, merged_));
    }
    map(
        cache_.key_size, [&](F q) { return q * scale; }, to,
        read_line(dtype, query, cache_.key_size, to));
    if (!in_shorts()) return;
    std::fill(to + cache_.key_size, to + stride_, 0.f);
    I largest = {};
    for (int64_t i = 0; i < stride_; i += kLanes) largest = larger(largest, I(abs(load(to + i))));
    query_scales_[count_ - 1] = shorten(to, stride_, largest_of(largest), cache_.key_size);
  }

  // Forgets the keys that a row has taken in.
  void restart(int row) {
    peaks_[row] = kNoScore;
    totals_[row] = F{};
    std::fill_n(sum(row), stride_, 0.f);
  }

  // Takes in keys [begin, end), each of which some row must see: no other slot is ever multiplied.
  // It fetches ahead among the keys before `limit`.
  void attend(const int32_t* blocks, int64_t head, int64_t begin, int64_t end, int64_t limit) {
    attend(blocks, head, begin, end, limit, [](int, int64_t, int64_t, float*) {});
  }

  // Before the softmax, bias(row, first key, count, scores) may add to the scores of some keys,
  // in base 2.
  template <class Bias>
  void attend(const int32_t* blocks, int64_t head, int64_t begin, int64_t end, int64_t limit,
              Bias&& bias) {
    const int64_t span = cache_.block_size % kSpan ? kBlockMultiple : kSpan;
    const auto page_of = [&](int64_t key) {
      return cache_.page(blocks[key / cache_.block_size], head);
    };
    for (int64_t start = begin / span * span; start < end; start += span) {
      const int64_t from = std::max(begin, start) - start, to = std::min(end - start, span);
      const int64_t token = start % cache_.block_size,
                    later = start + span < limit ? start + span : start;
      T *page = page_of(start), *next_keys = cache_.keys(page_of(later), later % cache_.block_size);
      // Rows that lie wholly before the span have nothing to add.
      int row = 0;
      while (rows_[row].last_key < start) ++row;
      const int64_t panels = ceil_div(to, kPanel);
      // Each product fetches what the next one reads: these values, and then the next keys.
      const T* next = cache_.latent ? next_keys : cache_.values(page, token);
      const Wide* keys = widen(cache_.keys(page, token), 0, panels * kPanel * cache_.key_size);
      multiply(row, queries_, stride_, query_scales_, {0, cache_.key_size}, panels, keys,
               cache_.key_size * kPanel, scores_, kSpan, false,
               Prefetch::of(next, cache_.key_size * kPanel));
      const int width = round_up(to, kBlockMultiple);
      if constexpr (kCoded) {
        read_scales(page, token, {from, to}, width);
        const BF16* scales = cache_.scales(page_of(later), false);
        for (int64_t i = 0; i < 2 * cache_.block_size; i += 32) fetch(scales + i);
      }
      for (int r = row; r < count_; ++r) {
        bias(r, start + from, to - from, scores_ + r * kSpan + from);
        width == kSpan ? weigh<kSpan>(r, start, from, to)
                       : weigh<kBlockMultiple>(r, start, from, to);
      }
      if (cache_.latent)
        add_keys(row, keys, from, to);
      else
        add_values(row, page, token, from, to, next_keys);
    }
  }

  // The weighted sum of values, not yet divided by the total.
  float* sum(int row) const { return sums_ + row * stride_; }
  // Room for another such sum, in which the caller may merge several ranges of keys.
  float* merged_sum(int row) const { return merged_ + row * stride_; }
  Softmax softmax(int row) const { return {peaks_[row], reduce_sum(totals_[row])}; }

 private:
  bool in_shorts() const { return KvCache<T>::kShorts && cache_.paired; }
  bool in_halves() const { return KvCache<T>::kHalves && cache_.paired; }

  // c (+)= a x w, for the rows from `row` on and some terms, at which w starts. The rows may have
  // been cut to 16 bits.
  CB_INLINE void multiply(int row, const float* a, int64_t a_stride, const float* scales,
                          Range terms, int64_t panels, const Wide* w, int64_t panel_stride,
                          float* c, int64_t c_stride, bool add, const Prefetch& next) const {
    a += row * a_stride, c += row * c_stride;
    if constexpr (KvCache<T>::kHalves)
      if (in_halves())
        return multiply_halves(count_ - row, panels, reinterpret_cast<const BF16*>(a) + terms.begin,
                               2 * a_stride, w, panel_stride, terms.size(), c, c_stride, add, next);
    if constexpr (KvCache<T>::kShorts)
      if (in_shorts())
        return multiply_shorts({count_ - row, reinterpret_cast<const int16_t*>(a) + terms.begin,
                                2 * a_stride, scales + row},
                               panels, w, panel_stride, terms.size(), c, c_stride, add, next);
    multiply_panels(count_ - row, panels, a + terms.begin, a_stride, w, panel_stride, terms.size(),
                    c, c_stride, add, next);
  }

  // Float8 is widened to `place` in widened_. The products read other types where they are.
  CB_INLINE const Wide* widen(const T* from, int64_t place, int64_t count) {
    if constexpr (kFloat8) {
      cache_.code.widen(from, count, widened_ + place);
      return widened_ + place;
    } else {
      return from;
    }
  }

  // The scales of unused slots may be NaN, and become 0.
  CB_INLINE void read_scales(T* page, int64_t token, Range used, int width) {
    const BF16* of_values = cache_.scales(page, !cache_.latent) + token;
    for (int i = 0; i < width; i += kLanes) {
      const I key = lane_numbers() + i;
      key_scales_[i / kLanes] = load(cache_.scales(page, false) + token + i);
      value_scales_[i / kLanes] =
          (key >= int(used.begin)) & (key < int(used.end)) ? load(of_values + i) : F{};
    }
  }

  // The rare steps: a soft cap, ALiBi, and the mask of all keys but `seen`.
  __attribute__((noinline)) void adjust(const QueryRow& row, int64_t start, Range seen, int width,
                                        float* scores) const {
    for (int i = 0; i < width; i += kLanes) {
      const I key = lane_numbers() + i;
      F score = load(scores + i);
      if (kCoded || in_halves()) score *= key_scales_[i / kLanes];
      if (soft_cap_ != 0) score = soft_cap_ * tanh(score / soft_cap_);
      score = fma(splat(-row.slope), abs(to_float(key + int(start - row.position))), score);
      // A choice, not a sum: what an unused slot holds may be NaN.
      store(scores + i,
            (key >= int(seen.begin)) & (key < int(seen.end)) ? score : splat(-kInfinity));
    }
  }

  __attribute__((noinline)) void raise_peak(int r, F highest) {
    const float peak = std::ceil(reduce_max(max(highest, splat(peaks_[r]))));
    const float shrink = power_of_two(peaks_[r] - peak);
    if (peaks_[r] != kNoScore) map(stride_, [&](F x) { return x * shrink; }, sum(r), sum(r));
    totals_[r] *= shrink;
    peaks_[r] = peak;
  }

  // Turns a row's scores for one span into weights.
  template <int Width>
  CB_INLINE void weigh(int r, int64_t start, int64_t from, int64_t to) {
    constexpr int kVectors = Width / kLanes, kTogether = std::min(kVectors, 4);
    const QueryRow& row = rows_[r];
    float* scores = scores_ + r * kSpan;
    const Range seen{std::max(from, row.first_key - start),
                     std::clamp<int64_t>(row.last_key + 1 - start, 0, to)};
    const bool is_plain = seen.size() == Width && soft_cap_ == 0 && row.slope == 0;
    if (!is_plain) adjust(row, start, seen, Width, scores);
    F highest[2] = {splat(kNoScore), splat(kNoScore)};
    CB_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      F score = load(scores + v * kLanes);
      if ((kCoded || in_halves()) && is_plain) store(scores + v * kLanes, score *= key_scales_[v]);
      highest[v % 2] = v < 2 ? score : max(highest[v % 2], score);
    }
    highest[0] = max(highest[0], highest[1]);
    if (any(highest[0] > peaks_[r] + kPeakSlack)) raise_peak(r, highest[0]);
    const F peak = splat(peaks_[r]);
    F total = totals_[r];
    I largest = {};
    CB_UNROLL
    for (int first = 0; first < kVectors; first += kTogether) {
      F weights[kTogether];
      CB_UNROLL
      for (int v = 0; v < kTogether; ++v) weights[v] = load(scores + (first + v) * kLanes) - peak;
      exp2_together(weights);
      CB_UNROLL
      for (int v = 0; v < kTogether; ++v) {
        if (in_halves()) {
          BF16* to = reinterpret_cast<BF16*>(scores) + (first + v) * kLanes;
          store(to, weights[v]);
          total += load(to);
          continue;
        }
        total += weights[v];
        if (kCoded) weights[v] *= value_scales_[first + v];
        largest = larger(largest, I(abs(weights[v])));
        store(scores + (first + v) * kLanes, weights[v]);
      }
    }
    totals_[r] = total;
    if (KvCache<T>::kShorts) largest_weights_[r] = largest;
  }

  CB_INLINE void add_values(int row, T* page, int64_t token, int64_t from, int64_t to,
                            const T* next) {
    float scales[kTileQueries];
    const bool paired = in_shorts() || in_halves();
    const Range keys = paired ? Range{from / 2 * 2, round_up(to, 2)} : Range{from, to};
    if (in_shorts()) {
      for (int r = row; r < count_; ++r) scales[r] = largest_of(largest_weights_[r]);
      for (int r = row; r < count_; ++r)
        scales[r] = shorten(scores_ + r * kSpan, round_up(to, kBlockMultiple), scales[r], kSpan);
    }
    const int64_t apart = kFloat8 ? kSpan * kPanel : cache_.value_panel_stride();
    const Wide* values = widen(cache_.values(page, token), 0, 0);
    for (int64_t p = 0; kFloat8 && p < cache_.value_panels; ++p)
      widen(cache_.values(page, token) + p * cache_.value_panel_stride(), p * apart, to * kPanel);
    // Half of a pair may be an unused slot, and a bfloat16 there may be NaN.
    const Range whole = in_halves() ? Range{round_up(from, 2), to / 2 * 2} : keys;
    if constexpr (KvCache<T>::kHalves)
      if (from < whole.begin) add_lone_value(row, values, from);
    if (whole.size() > 0)
      multiply(row, scores_, kSpan, scales, whole, cache_.value_panels,
               values + whole.begin * kPanel, apart, sums_, stride_, true,
               Prefetch::of(next, cache_.value_panel_stride()));
    if constexpr (KvCache<T>::kHalves)
      if (to > whole.end) add_lone_value(row, values, to - 1);
    if (cache_.rest == 0) return;
    Wide padded[kSpan * kPanel] = {};
    const T* rest = cache_.rest_of_values(page, token + from);
    for (int64_t key = from; key < to; ++key)
      for (int d = 0; d < cache_.rest; ++d, ++rest)
        if constexpr (kFloat8)
          padded[key * kPanel + d] = cache_.code.widen(*rest);
        else if (paired)
          padded[(key / 2 * kPanel + d) * 2 + key % 2] = *rest;
        else
          padded[key * kPanel + panel_slot<T>(d)] = *rest;
    multiply(row, scores_, kSpan, scales, keys, 1, padded + keys.begin * kPanel, 0,
             sums_ + cache_.value_panels * kPanel, stride_, true, Prefetch::of(padded, 0));
  }

  // Adds one token of a pair of bfloat16 values.
  void add_lone_value(int row, const Wide* values, int64_t key) {
    alignas(64) Wide pairs[kMaxHeadSize / kPanel][2 * kPanel];
    const int64_t first = key / 2 * 2;
    for (int64_t p = 0; p < cache_.value_panels; ++p)
      for (int i = 0; i < 2 * kPanel; i += kPanel) {
        const U both = load_as<U>(values + p * cache_.value_panel_stride() + first * kPanel + i);
        store_as(pairs[p] + i, both & 0xffffu << key % 2 * 16);
      }
    multiply(row, scores_, kSpan, nullptr, {first, first + 2}, cache_.value_panels, pairs[0],
             2 * kPanel, sums_, stride_, true, Prefetch::of(pairs[0], 0));
  }

  // A latent cache's values are its keys, turned round a panel at a time.
  void add_keys(int row, const Wide* keys, int64_t from, int64_t to) {
    alignas(64) float turned[kSpan * kPanel];
    for (int64_t first = 0; first < cache_.value_size; first += kPanel) {
      for (int64_t key = from / kPanel * kPanel; key < to; key += kPanel)
        for (int64_t d = 0; d < kPanel; d += kLanes) {
          F squares[2][kLanes];
          CB_UNROLL
          for (int i = 0; i < kLanes; ++i) {
            F halves[2];
            const int64_t dimension = std::min(first + d + i, cache_.value_size - 1);
            load_panel(keys + key * cache_.key_size + dimension * kPanel, halves);
            squares[0][i] = halves[0], squares[1][i] = halves[1];
          }
          CB_UNROLL
          for (int half = 0; half < 2; ++half) {
            transpose(squares[half]);
            CB_UNROLL
            for (int i = 0; i < kLanes; ++i)
              store(turned + (key + half * kLanes + i) * kPanel + d, squares[half][i]);
          }
        }
      multiply_panels(count_ - row, 1, scores_ + row * kSpan + from, kSpan, turned + from * kPanel,
                      0, to - from, sum(row) + first, stride_, true, Prefetch::of(turned, 0));
    }
  }

  const KvCache<T>& cache_;
  const float soft_cap_;
  const int64_t stride_;
  float *const queries_, *const sums_, *const merged_, *const scores_;
  F16* const widened_;
  int count_ = 0;
  QueryRow rows_[kTileQueries];
  float peaks_[kTileQueries], query_scales_[kTileQueries];
  F totals_[kTileQueries];
  // Of a coded span. In bfloat16, each key has the scale of the scores.
  F key_scales_[kSpan / kLanes], value_scales_[kSpan / kLanes];
  I largest_weights_[kTileQueries];  // Their bits, lane by lane.
};

}  // namespace cb
