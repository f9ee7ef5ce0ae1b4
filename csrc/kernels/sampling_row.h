// One row of logits, indexed so that its largest values are found without sorting it.
//
// NaN counts as minus infinity, and plus infinity as the largest float. Equal values rank by
// token id, so every question here has exactly one answer.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>

#include "runtime/op.h"
#include "runtime/team.h"
#include "simd/math.h"

namespace cb {

struct Candidate {
  float logit;
  int32_t token;
  float weight;

  bool operator<(const Candidate& other) const {  // Ranks before.
    return logit > other.logit || (logit == other.logit && token < other.token);
  }
};

inline const Tensor& need_logits(const Op& op) {
  const Tensor& logits = op.need_lines(0, "logits", only(Dtype::f32), 2);
  op.require(logits.width() > 0 && logits.width() < INT32_MAX - 64,
             "logits need 1 to 2^31 columns");
  return logits;
}

class LogitRow {
 public:
  // Four cache lines: few enough maxima to scan them one by one, few tokens behind each.
  static constexpr int64_t kBlock = 64;

  // What some blocks hold.
  struct Survey {
    float top = -kInfinity;
    bool spoiled = false;  // By NaN or plus infinity, which no sound model computes.

    void add(Survey more) { top = std::max(top, more.top), spoiled |= more.spoiled; }
  };

  // Takes the thread's scratch memory, and surveys the whole row.
  LogitRow(const Tensor& logits, int64_t row, Team& team) : LogitRow(logits, row, team, nullptr) {
    adopt(survey({0, blocks_}));
  }

  // For threads that survey a row together, and so share room for two floats a block.
  LogitRow(const Tensor& logits, int64_t row, Team& team, float* shared)
      : values_(reinterpret_cast<const float*>(logits.row(row))),
        width_(logits.width()),
        blocks_(ceil_div(width_, kBlock)),
        candidates_(team.scratch<Candidate>(width_ + 1 + blocks_)),
        maxima_(shared ? shared : reinterpret_cast<float*>(candidates_ + width_ + 1)),
        weights_(maxima_ + blocks_) {}

  Survey survey(Range blocks) {
    I sound = ~I{};
    float top = -kInfinity;
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      F best = splat(-kInfinity);
      for_each_raw_vector(block, [&](F x) {
        best = max(x, best);  // NaN leaves it as it is.
        sound &= x < kInfinity;
      });
      top = std::max(top, maxima_[block] = std::min(reduce_max(best), FLT_MAX));
    }
    return {top, any(~sound)};
  }
  // All that follows needs the survey of the whole row.
  void adopt(Survey whole) { whole_ = whole; }

  bool spoiled() const { return whole_.spoiled; }
  int64_t blocks() const { return blocks_; }
  int64_t block_end(int64_t block) const { return std::min(width_, (block + 1) * kBlock); }
  float top() const { return whole_.top; }

  float operator[](int64_t token) const {
    return std::min(std::max(-kInfinity, values_[token]), FLT_MAX);
  }

  int64_t top_token() const {
    int64_t token = (std::find(maxima_, maxima_ + blocks_, top()) - maxima_) * kBlock;
    while ((*this)[token] != top()) ++token;
    return token;
  }

  // A token weighs exp((logit - top) * scale). The top must be finite.
  void weigh(Range blocks, float scale) {
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      F total = {};
      for_each_vector(block, [&](F x) { total += exp_bounded((x - top()) * scale); });
      weights_[block] = reduce_sum(total);
    }
  }

  // These three need all blocks weighed.
  float block_weight(int64_t block) const { return weights_[block]; }
  double weight() const { return std::accumulate(weights_, weights_ + blocks_, 0.); }
  // Of the tokens that rank before this one.
  double weight_before(int64_t token, float scale) const {
    const float logit = (*this)[token];
    double total = 0;
    for (int64_t block = 0; block < blocks_; ++block) {
      if (maxima_[block] < logit) continue;
      F sum = {};
      I tokens = lane_numbers() + int32_t(block * kBlock);
      for_each_vector(block, [&](F x) {
        const I before = (x > logit) | ((x == logit) & (tokens < int32_t(token)));
        sum += before ? exp_bounded((x - top()) * scale) : F{};
        tokens += kLanes;
      });
      total += reduce_sum(sum);
    }
    return total;
  }

  int64_t count_at_least(float floor) const {
    if (floor == -kInfinity) return width_;
    I counts = {};
    for (int64_t block = 0; block < blocks_; ++block)
      if (maxima_[block] >= floor) for_each_vector(block, [&](F x) { counts -= x >= floor; });
    return reduce(counts, [](I a, I b) { return a + b; });
  }

  // Filled by the two `gather` functions, which return how many they found.
  Candidate* candidates() const { return candidates_; }

  int64_t gather_at_least(float floor) {
    int64_t count = 0;
    for (int64_t block = 0; block < blocks_; ++block) {
      if (maxima_[block] < floor) continue;
      for (int64_t token = block * kBlock, end = block_end(block); token < end; ++token) {
        const float logit = (*this)[token];
        candidates_[count] = {logit, int32_t(token), 0};
        count += logit >= floor;
      }
    }
    return count;
  }

  // The first `most` in rank of those that reach `floor`, in no particular order.
  int64_t gather_best(int64_t most, float floor) {
    if (most <= blocks_) {
      // At least `most` tokens reach the block maximum of that rank.
      for (int64_t block = 0; block < blocks_; ++block) candidates_[block] = {maxima_[block], 0, 0};
      std::nth_element(candidates_, candidates_ + most - 1, candidates_ + blocks_);
      floor = std::max(floor, candidates_[most - 1].logit);
    }
    const int64_t count = gather_at_least(floor);
    if (count <= most) return count;
    std::nth_element(candidates_, candidates_ + most, candidates_ + count);
    return most;
  }

 private:
  static CB_INLINE F clean(F x) { return min(max(x, splat(-kInfinity)), splat(FLT_MAX)); }

  template <class Body>
  CB_INLINE void for_each_vector(int64_t block, Body&& body) const {
    for_each_raw_vector(block, [&](F x) { body(clean(x)); });
  }

  template <class Visit>
  CB_INLINE void for_each_raw_vector(int64_t block, Visit&& visit) const {
    const float* from = values_ + block * kBlock;
    const int64_t count = width_ - block * kBlock;
    if (count >= kBlock) {
      CB_UNROLL
      for (int64_t i = 0; i < kBlock; i += kLanes) visit(load(from + i));
    } else {
      for (int64_t i = 0; i < count; i += kLanes) visit(load_some(from + i, count - i, -kInfinity));
    }
  }

  const float* values_;
  int64_t width_, blocks_;
  Candidate* candidates_;
  float *maxima_, *weights_;
  Survey whole_;
};

}  // namespace cb
