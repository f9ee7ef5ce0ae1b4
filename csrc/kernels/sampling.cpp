// Draws each row's next token: temperature, then min-p, top-k and top-p.
#include <optional>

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
  bool greedy = false;

  // Otherwise, only the tokens near the top are weighed.
  bool weighs_all() const { return !greedy && !top_k && !(min_p > 0); }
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
  if (!settings.weighs_all()) {
    const float floor = floor_at(settings.min_p > 0 ? -std::log(settings.min_p) : kInfinity);
    count = settings.top_k ? row.gather_best(settings.top_k, floor) : row.gather_at_least(floor);
    total = weigh(row.candidates(), count, row.top(), settings.scale);
  } else {
    // The nucleus is usually a few tokens near the top, so look only as deep as it takes.
    // 2^31 tokens below the last depth would together weigh less than a float can tell.
    total = row.weight();
    for (float depth : {3, 6, 9, 13, 20, 40}) {
      count = row.gather_at_least(floor_at(depth));
      if (weigh(row.candidates(), count, row.top(), settings.scale) >= settings.top_p * total)
        break;
    }
  }
  return settings.top_p < 1 ? keep_nucleus(row.candidates(), count, settings.top_p * total) : count;
}

int64_t draw_filtered(LogitRow& row, const Settings& settings) {
  const int64_t count = filter(row, settings);
  Race race(settings.key);
  for (const Candidate* each = row.candidates(); each < row.candidates() + count; ++each)
    race.enter(each->token, each->weight);
  return race.winner();
}

// Blocks race first and then the winner's tokens, so few random numbers are needed.
int64_t draw_any(const LogitRow& row, float scale, uint64_t key, int64_t width) {
  Race blocks(random_bits(key, width)), tokens(key);
  for (int64_t block = 0; block < row.blocks(); ++block)
    blocks.enter(block, row.block_weight(block));
  const int64_t block = blocks.winner();
  for (int64_t token = block * LogitRow::kBlock; token < row.block_end(block); ++token)
    tokens.enter(token, std::exp((row[token] - row.top()) * scale));
  return tokens.winner();
}

// Under top-p alone, any token is drawn and stands if it is in the nucleus. That needs no sorting,
// however flat the logits are. A nucleus that is missed many times is small, and quickly gathered.
int64_t draw(LogitRow& row, Settings settings, int64_t width) {
  constexpr int kTries = 8;
  for (int tries = 0; settings.weighs_all() && tries < kTries; ++tries) {
    const int64_t token = draw_any(row, settings.scale, settings.key, width);
    if (settings.top_p >= 1 ||
        row.weight_before(token, settings.scale) < settings.top_p * row.weight())
      return token;
    settings.key = random_bits(settings.key, width + 1);
  }
  return draw_filtered(row, settings);
}

// Overwrites the row with the logits of the distribution that `token` was drawn from.
void write_back(LogitRow& row, const Settings& settings, int64_t token, float* to, int64_t width) {
  if (settings.weighs_all() && settings.top_p >= 1) {
    for (int64_t i = 0; i < width; ++i) to[i] = row[i] * settings.scale;
    return;
  }
  const int64_t count = filter(row, settings);
  const float drawn = row[token];  // At the nucleus's edge, rounding may have left it out.
  std::fill_n(to, width, -kInfinity);
  for (const Candidate* each = row.candidates(); each < row.candidates() + count; ++each)
    to[each->token] = each->logit * settings.scale;
  to[token] = drawn * settings.scale;
}

// Where rows are fewer than threads, each is surveyed and weighed in slices.
int64_t slices_of(const Tensor& logits, int threads) {
  constexpr int64_t kLeastTokens = 4096;
  const int64_t rows = std::max<int64_t>(1, logits.shape[0]);
  return std::max<int64_t>(1, std::min(threads / rows, logits.width() / kLeastTokens));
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
  const Tensor& logits = op.tensors[kLogits];
  const int64_t slices = slices_of(logits, op.threads);
  op.counters = slices > 1 ? rows : 0;
  op.shared_bytes = op.counters * (slices * sizeof(LogitRow::Survey) +
                                   2 * ceil_div(logits.width(), LogitRow::kBlock) * sizeof(float));
  op.nanoseconds = logits.numel() / 4;
}

std::optional<Settings> settings_of(const Op& op, int64_t i, Team& team) {
  const int64_t req_index = op.tensors[kReqIndices].as<int32_t>()[i];
  if (req_index < 0 || req_index >= op.tensors[kShapes].shape[0]) {
    team.fail("draw_tokens: a req_index is out of range");
    return {};
  }
  const auto* shape = reinterpret_cast<const float*>(op.tensors[kShapes].row(req_index));
  const auto* integers = reinterpret_cast<const int64_t*>(op.tensors[kIntegers].row(req_index));
  const int32_t position = op.tensors[kPositions].as<int32_t>()[i];
  return Settings{std::clamp(1 / shape[0], FLT_MIN, FLT_MAX),
                  shape[1],
                  std::min(shape[2], 1.f),
                  integers[0] > 0 && integers[0] < op.tensors[kLogits].width() ? integers[0] : 0,
                  random_bits(random_bits(integers[1], 0), position),
                  !(shape[0] > 0)};
}

// Weighs one slice of a surveyed row. Whoever ends the last slice draws.
void finish(const Op& op, int64_t i, LogitRow& row, int64_t slice, int64_t slices, Team& team) {
  const std::optional<Settings> settings = settings_of(op, i, team);
  if (!settings) return;
  const bool drawable = !row.spoiled() && row.top() > -kInfinity;
  if (drawable && settings->weighs_all())
    row.weigh(Range{0, row.blocks()}.share(slice, slices), settings->scale);
  if (!team.completes(op, i, 1, slices)) return;
  const Tensor& logits = op.tensors[kLogits];
  int32_t& token = op.tensors[kTokens].as<int32_t>()[i];
  if (!drawable) {
    token = row.spoiled() ? kNotFinite : kNoToken;
  } else if (settings->greedy) {
    token = row.top_token();
  } else {
    token = draw(row, *settings, logits.width());
    if (op.ints[0])
      write_back(row, *settings, token, reinterpret_cast<float*>(logits.row(i)), logits.width());
  }
}

void run_draw(const Op& op, Team& team) {
  const Tensor& logits = op.tensors[kLogits];
  const int64_t rows = logits.shape[0], slices = slices_of(logits, team.size());
  if (slices == 1)
    return team.for_each(rows, [&](int64_t i) {
      LogitRow row(logits, i, team);
      finish(op, i, row, 0, 1, team);
    });
  auto* surveys = team.shared<LogitRow::Survey>(op);
  const auto row_of = [&](int64_t i) {
    const int64_t room = 2 * ceil_div(logits.width(), LogitRow::kBlock);
    return LogitRow(logits, i, team, reinterpret_cast<float*>(surveys + rows * slices) + i * room);
  };
  team.for_each(rows * slices, [&](int64_t item) {
    LogitRow row = row_of(item / slices);
    surveys[item] = row.survey(Range{0, row.blocks()}.share(item % slices, slices));
  });
  team.barrier();
  team.for_each(rows * slices, [&](int64_t item) {
    const int64_t i = item / slices;
    LogitRow::Survey whole;
    for (int64_t slice = 0; slice < slices; ++slice) whole.add(surveys[i * slices + slice]);
    LogitRow row = row_of(i);
    row.adopt(whole);
    finish(op, i, row, item % slices, slices, team);
  });
}

// Ints: whether to overwrite the logits with the processed ones.
const Register draw_tokens({"draw_tokens", 1 << kLogits | 1 << kTokens, 0, check_draw, run_draw,
                            nullptr});

}  // namespace
}  // namespace cb
