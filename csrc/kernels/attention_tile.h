// Attention for some query rows that share a KV head, over a range of keys, with a running softmax.
#pragma once

#include <cmath>

#include "kernels/kv_cache.h"
#include "simd/math.h"

namespace cb {

// Each key is read once for this many rows, whose queries, scores and sums fit in L1 or L2.
constexpr int kTileQueries = 48;
// Keys are taken this many at a time at most, and never across the edge of a block.
constexpr int kSpan = 64;

// A row's softmax so far: `total` is the sum of exp(score - peak).
struct Softmax {
  float peak, total;
};

struct QueryRow {
  int64_t first_key, position;  // It sees the keys from one to the other.
  float slope;                  // ALiBi.
};

template <class T>
class AttentionTile {
 public:
  static int64_t scratch_floats(int64_t head_size) {
    return kTileQueries * (2 * round_up(head_size, kPanel) + kSpan);
  }

  AttentionTile(const KvCache<T>& cache, float soft_cap, float* scratch)
      : cache_(cache),
        soft_cap_(soft_cap),
        stride_(round_up(cache.head_size, kPanel)),
        queries_(scratch),
        sums_(queries_ + kTileQueries * stride_),
        scores_(sums_ + kTileQueries * stride_) {}

  // Returns where the row's scaled query goes. Positions must not decrease from row to row.
  float* add_row(const QueryRow& row) {
    rows_[count_] = row;
    peaks_[count_] = kNoScore;
    totals_[count_] = F{};
    std::fill_n(sum(count_), stride_, 0.f);
    return queries_ + count_++ * stride_;
  }

  // Takes in keys [begin, end), each of which some row must see: no other slot is ever multiplied.
  void attend(const int32_t* blocks, int64_t head, int64_t begin, int64_t end) {
    const int64_t span = cache_.block_size % kSpan ? kBlockMultiple : kSpan;
    const auto page_of = [&](int64_t key) {
      return cache_.page(blocks[key / cache_.block_size], head);
    };
    for (int64_t start = begin / span * span; start < end; start += span) {
      const int64_t from = std::max(begin, start) - start, to = std::min(end - start, span);
      const int64_t token = start % cache_.block_size,
                    later = start + span < end ? start + span : start;
      T *page = page_of(start), *next = page_of(later);
      // Rows that lie wholly before the span have nothing to add.
      int row = 0;
      while (rows_[row].position < start) ++row;
      const int64_t panels = ceil_div(to, kPanel);
      // Each product fetches what the next one reads: these values, and then the next keys.
      multiply_panels(count_ - row, panels, queries_ + row * stride_, stride_,
                      cache_.keys(page, token), cache_.head_size * kPanel, cache_.head_size,
                      scores_ + row * kSpan, kSpan, false, cache_.values(page, token));
      for (int r = row; r < count_; ++r) weigh(r, start, panels * kPanel, from, to);
      add_values(row, page, token, from, to, cache_.keys(next, later % cache_.block_size));
    }
  }

  // The weighted sum of values, not yet divided by the total.
  float* sum(int row) const { return sums_ + row * stride_; }
  Softmax softmax(int row) const { return {peaks_[row], reduce_sum(totals_[row])}; }

 private:
  // Finite, so that a masked score less the peak is -infinity and not NaN.
  static constexpr float kNoScore = -3e38f;

  // Turns a row's scores for one span into weights.
  CB_INLINE void weigh(int r, int64_t start, int width, int64_t from, int64_t to) {
    const QueryRow& row = rows_[r];
    float* scores = scores_ + r * kSpan;
    const int low = std::max(from, row.first_key - start);
    const int high = std::min(to, row.position + 1 - start);
    if (low > 0 || high < width || soft_cap_ != 0 || row.slope != 0) {
      for (int i = 0; i < width; i += kLanes) {
        const I key = lane_numbers() + i;
        F score = load(scores + i);
        if (soft_cap_ != 0) score = soft_cap_ * tanh(score / soft_cap_);
        score = fma(splat(row.slope), to_float(key + int(start - row.position)), score);
        // A choice, not a sum: what an unused slot holds may be NaN.
        store(scores + i, (key >= low) & (key < high) ? score : splat(-kInfinity));
      }
    }
    F highest = load(scores);
    for (int i = kLanes; i < width; i += kLanes) highest = max(highest, load(scores + i));
    if (any(highest > peaks_[r])) {
      const float peak = reduce_max(max(highest, splat(peaks_[r])));
      const F shrink = exp_bounded(splat(peaks_[r] - peak));
      for (int64_t d = 0; d < stride_; d += kLanes) store(sum(r) + d, load(sum(r) + d) * shrink);
      totals_[r] *= shrink;
      peaks_[r] = peak;
    }
    const F peak = splat(peaks_[r]);
    F total = totals_[r];
    for (int i = 0; i < width; i += kLanes) {
      const F weight = exp_bounded(load(scores + i) - peak);
      store(scores + i, weight);
      total += weight;
    }
    totals_[r] = total;
  }

  CB_INLINE void add_values(int row, T* page, int64_t token, int64_t from, int64_t to,
                            const T* next) {
    const float* weights = scores_ + row * kSpan + from;
    multiply_panels(count_ - row, cache_.value_panels, weights, kSpan,
                    cache_.values(page, token + from), cache_.value_panel_stride(), to - from,
                    sum(row), stride_, true, next);
    if (cache_.rest == 0) return;
    T padded[kSpan * kPanel] = {};
    const T* rest = cache_.rest_of_values(page, token + from);
    for (int64_t key = 0; key < to - from; ++key)
      for (int d = 0; d < cache_.rest; ++d) padded[key * kPanel + panel_slot<T>(d)] = *rest++;
    multiply_panels(count_ - row, 1, weights, kSpan, padded, 0, to - from,
                    sum(row) + cache_.value_panels * kPanel, stride_, true, padded);
  }

  const KvCache<T>& cache_;
  const float soft_cap_;
  const int64_t stride_;
  float *const queries_, *const sums_, *const scores_;
  int count_ = 0;
  QueryRow rows_[kTileQueries];
  float peaks_[kTileQueries];
  F totals_[kTileQueries];
};

}  // namespace cb
