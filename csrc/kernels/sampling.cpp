// Draws each row's next token: temperature, then min-p, top-k and top-p.
#include "kernels/sampling_row.h"

namespace cb {
namespace {

enum { kLogits, kTokens, kReqIndices, kPositions, kShapes, kIntegers };
// What a row yields when no token can be drawn from it. Mirrored in kernels/sampling.py.
enum { kNoToken = -1, kNotFinite = -2 };

// SplitMix64: output `index` of the stream that starts at `state`.
uint64_t random_bits(uint64_t state, uint64_t index) {
  uint64_t z = state + (index + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
  z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
  return z ^ (z >> 31);
}

// Each entrant finishes after an exponential time whose rate is its weight, and so wins in
// proportion to it. Its luck depends on the key and its number alone. Unlike a search through
// cumulative sums, rounding noise in the weights therefore almost never changes the winner.
class Race {
 public:
  explicit Race(uint64_t key) : key_(key) {}

  void enter(int64_t entrant, double weight) {
    const double uniform = ((random_bits(key_, entrant) >> 12) + 0.5) * 0x1p-52;
    // The time at rate 1 exceeds `uniform`, which rules most entrants out without a logarithm.
    if (!(uniform < best_ * weight)) return;
    const double time = -std::log1p(-uniform) / weight;
    if (time < best_) best_ = time, winner_ = entrant;
  }

  int64_t winner() const { return winner_; }

 private:
  uint64_t key_;
  double best_ = kInfinity;
  int64_t winner_ = 0;
};

struct Settings {
  float scale;  // 1 / temperature
  float top_p, min_p;
  int64_t top_k;  // 0 keeps all.
  uint64_t key;

  bool filters() const { return top_k || top_p < 1 || min_p > 0; }
};

double weigh(Candidate* candidates, int64_t count, float top, float scale) {
  double total = 0;
  for (Candidate* each = candidates; each < candidates + count; ++each)
    total += each->weight = std::exp((each->logit - top) * scale);
  return total;
}

// Moves the fewest best candidates that weigh `needed` to the front, and returns their number.
int64_t keep_nucleus(Candidate* candidates, int64_t count, double needed) {
  int64_t kept = 0;
  while (count - kept > 1) {
    const int64_t middle = (kept + count) / 2;
    std::nth_element(candidates + kept, candidates + middle, candidates + count);
    double weight = 0;
    for (int64_t i = kept; i < middle; ++i) weight += candidates[i].weight;
    if (weight >= needed) {
      count = middle;
    } else {
      needed -= weight;
      kept = middle;
    }
  }
  return count;
}

// Gathers and weighs the tokens that pass the filters, of which the top is always one.
int64_t filter(LogitRow& row, const Settings& settings) {
  const auto floor_at = [&](float depth) {
    return std::max(-FLT_MAX, row.top() - depth / settings.scale);
  };
  int64_t count = 0;
  double total = 0;
  if (settings.top_k || settings.min_p > 0) {
    const float floor = floor_at(settings.min_p > 0 ? -std::log(settings.min_p) : kInfinity);
    count = settings.top_k ? row.gather_best(settings.top_k, floor) : row.gather_at_least(floor);
    total = weigh(row.candidates(), count, row.top(), settings.scale);
  } else {
    // The nucleus is usually a few tokens near the top, so look only as deep as it takes.
    // 2^31 tokens below the last depth would together weigh less than a float can tell.
    total = row.weight(settings.scale);
    for (float depth : {3, 6, 9, 13, 20, 40}) {
      count = row.gather_at_least(floor_at(depth));
      if (weigh(row.candidates(), count, row.top(), settings.scale) >= settings.top_p * total)
        break;
    }
  }
  return settings.top_p < 1 ? keep_nucleus(row.candidates(), count, settings.top_p * total) : count;
}

// `processed`, if not null, receives the logits of the distribution that was drawn from.
int64_t draw_filtered(LogitRow& row, const Settings& settings, float* processed, int64_t width) {
  const int64_t count = filter(row, settings);
  if (processed) std::fill_n(processed, width, -kInfinity);
  Race race(settings.key);
  for (const Candidate* each = row.candidates(); each < row.candidates() + count; ++each) {
    race.enter(each->token, each->weight);
    if (processed) processed[each->token] = each->logit * settings.scale;
  }
  return race.winner();
}

// Blocks race first and then the winner's tokens, so few random numbers are needed.
int64_t draw_any(const LogitRow& row, const Settings& settings, float* processed, int64_t width) {
  Race blocks(random_bits(settings.key, width)), tokens(settings.key);
  for (int64_t block = 0; block < row.blocks(); ++block)
    blocks.enter(block, row.block_weight(block, settings.scale));
  const int64_t block = blocks.winner();
  for (int64_t token = block * LogitRow::kBlock; token < row.block_end(block); ++token)
    tokens.enter(token, std::exp((row[token] - row.top()) * settings.scale));
  if (processed)
    for (int64_t token = 0; token < width; ++token) processed[token] = row[token] * settings.scale;
  return tokens.winner();
}

void check_draw(Op& op) {
  const int64_t rows = need_logits(op).shape[0];
  const auto need_rows = [&](int i, const char* name) {
    op.require(op.need_lines(i, name, only(Dtype::i32), 1).width() >= rows,
               "tokens, req_indices and positions need an element for each row of logits");
  };
  need_rows(kTokens, "tokens");
  need_rows(kReqIndices, "req_indices");
  need_rows(kPositions, "positions");
  const Tensor& shapes = op.need_lines(kShapes, "shapes", only(Dtype::f32), 2);
  const Tensor& integers = op.need_lines(kIntegers, "integers", only(Dtype::i64), 2);
  op.require(shapes.width() == 3 && integers.width() == 2 && shapes.shape[0] == integers.shape[0],
             "each request needs (temperature, top_p, min_p) and (top_k, seed)");
}

void run_draw(const Op& op, Team& team, int64_t begin, int64_t end) {
  const Tensor& logits = op.tensors[kLogits];
  const int64_t width = logits.width();
  for (int64_t i = begin; i < end; ++i) {
    const int64_t req_index = op.tensors[kReqIndices].as<int32_t>()[i];
    if (req_index < 0 || req_index >= op.tensors[kShapes].shape[0]) {
      team.fail("draw_tokens: a req_index is out of range");
      continue;
    }
    const auto* shape = reinterpret_cast<const float*>(op.tensors[kShapes].row(req_index));
    const auto* integers = reinterpret_cast<const int64_t*>(op.tensors[kIntegers].row(req_index));
    int32_t& token = op.tensors[kTokens].as<int32_t>()[i];
    LogitRow row(logits, i, team);
    if (row.spoiled() || row.top() == -kInfinity) {
      token = row.spoiled() ? kNotFinite : kNoToken;
      continue;
    }
    if (!(shape[0] > 0)) {
      token = row.top_token();
      continue;
    }
    const int32_t position = op.tensors[kPositions].as<int32_t>()[i];
    const Settings settings{std::clamp(1 / shape[0], FLT_MIN, FLT_MAX), shape[1],
                            std::min(shape[2], 1.f),
                            integers[0] > 0 && integers[0] < width ? integers[0] : 0,
                            random_bits(random_bits(integers[1], 0), position)};
    float* processed = op.ints[0] ? reinterpret_cast<float*>(logits.row(i)) : nullptr;
    token = settings.filters() ? draw_filtered(row, settings, processed, width)
                               : draw_any(row, settings, processed, width);
  }
}

// Ints: whether to overwrite the logits with the processed ones.
const Register draw_tokens({"draw_tokens", 1 << kLogits | 1 << kTokens, 1, check_draw, nullptr,
                            run_draw});

}  // namespace
}  // namespace cb
