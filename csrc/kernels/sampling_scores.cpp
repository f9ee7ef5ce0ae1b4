// What is reported about a row of logits: its best tokens, log-probabilities and ranks.
#include "kernels/sampling_row.h"

namespace cb {
namespace {

enum { kLogits, kTokens, kScores, kRanks };

const Tensor& need_tokens(const Op& op) {
  const Tensor& tokens = op.need_lines(kTokens, "tokens", only(Dtype::i32), 2);
  op.require(tokens.shape[0] == need_logits(op).shape[0], "each row of logits needs its tokens");
  return tokens;
}

void check_top(Op& op) {
  op.require(need_tokens(op).width() <= op.tensors[kLogits].width(),
             "more tokens are asked for than there are");
}

void run_top(const Op& op, Team& team, Part part) {
  const int64_t count = op.tensors[kTokens].width();
  if (count == 0) return;
  for (int64_t i = part.rows.begin; i < part.rows.end; ++i) {
    LogitRow row(op.tensors[kLogits], i, team);
    Candidate* best = row.candidates();
    std::sort(best, best + row.gather_best(count, -kInfinity));
    auto* tokens = reinterpret_cast<int32_t*>(op.tensors[kTokens].row(i));
    for (int64_t k = 0; k < count; ++k) tokens[k] = best[k].token;
  }
}

void check_scores(Op& op) {
  const Tensor& tokens = need_tokens(op);
  op.require(tokens.width() > 0, "each row needs a token to rank");
  op.require(op.need_lines(kScores, "scores", only(Dtype::f32), 2).same_shape(tokens),
             "scores and tokens must have the same shape");
  op.require(op.need_lines(kRanks, "ranks", only(Dtype::i32), 1).width() == tokens.shape[0],
             "each row needs a rank");
}

void run_scores(const Op& op, Team& team, Part part) {
  for (int64_t i = part.rows.begin; i < part.rows.end; ++i) {
    LogitRow row(op.tensors[kLogits], i, team);
    const auto* tokens = reinterpret_cast<const int32_t*>(op.tensors[kTokens].row(i));
    auto* scores = reinterpret_cast<float*>(op.tensors[kScores].row(i));
    const auto logit_of = [&](int64_t token) {
      if (token < op.tensors[kLogits].width()) return token < 0 ? -kInfinity : row[token];
      team.fail("score_tokens: a token is out of range");
      return -kInfinity;
    };
    const bool normalize = op.ints[0] && row.top() > -kInfinity;
    if (normalize) row.weigh({0, row.blocks()}, 1);
    const double top = normalize ? row.top() : 0, rest = normalize ? std::log(row.weight()) : 0;
    for (int64_t k = 0; k < op.tensors[kTokens].width(); ++k)
      scores[k] = logit_of(tokens[k]) - top - rest;
    op.tensors[kRanks].as<int32_t>()[i] = row.count_at_least(logit_of(tokens[0]));
  }
}

const Register top_tokens({"top_tokens", 1 << kTokens, 2, check_top, nullptr, run_top});
// Ints: whether to turn logits into log-probabilities.
const Register score_tokens({"score_tokens", 1 << kScores | 1 << kRanks, 4, check_scores, nullptr,
                             run_scores});

}  // namespace
}  // namespace cb
