// Finds each request's recurrent state, in a tensor [blocks, values].
//
// A block holds the state after the last token that falls into it. A step reads the block of the
// token before it and writes that of its last token, so a cached prefix keeps its state.
//
// A request's last tokens may be drafts, which could be rejected. The state after each goes to a
// row of `draft_states` instead. `draft_rows` has three numbers for each request: the row to start
// from (or -1 for its block), the row of its first draft, and how many drafts it has.
#pragma once

#include <array>
#include <vector>

#include "kernels/lines.h"
#include "kernels/requests.h"

namespace cb {

// What the tensors of every such kernel start with. Its first int is the block size.
enum {
  kStateOut,
  kStates,
  kStateTable,
  kStateStarts,
  kStateLengths,
  kDraftStates,
  kDraftRows,
  kStateInputs
};
constexpr unsigned kStateWrites = 1 << kStateOut | 1 << kStates | 1 << kDraftStates;

// Some tokens that lead from one state to another.
struct StateSpan {
  int64_t first_token, tokens;
  const char* before;  // Null at the start of a sequence.
  char* after;
};

struct StateRequest {
  // Each draft is a span of its own, and so gets the bits of a step of its own.
  template <class Body>
  void for_each_span(Body&& body) const {
    if (known.tokens) body(known);
    const char* before = known.tokens ? known.after : known.before;
    for (int64_t i = 0; i < drafts; ++i) {
      char* after = first_draft_state + i * draft_stride;
      body(StateSpan{known.first_token + known.tokens + i, 1, before, after});
      before = after;
    }
  }

  StateSpan known;
  int64_t drafts = 0, draft_stride = 0;
  char* first_draft_state = nullptr;
};

inline bool read_state_requests(const Op& op, Team& team, std::vector<StateRequest>& requests) {
  const Tensor &table = op.tensors[kStateTable], &states = op.tensors[kStates];
  const Tensor& lengths = op.tensors[kStateLengths];
  const auto state_at = [&](int64_t request, int64_t position) -> char* {
    const int64_t column = position / op.ints[0];
    if (position < 0 || column >= table.width()) return nullptr;
    const int64_t block = reinterpret_cast<const int32_t*>(table.row(request))[column];
    return block >= 0 && block < states.shape[0] ? states.row(block) : nullptr;
  };
  const auto add = [&](int64_t i, int64_t first, int64_t tokens) {
    const int64_t past = lengths.as<int32_t>()[i] - tokens;
    StateRequest& request = requests.emplace_back();
    request.known = {first, tokens, state_at(i, past - 1), nullptr};
    if (const Tensor &rows = op.tensors[kDraftRows], &kept = op.tensors[kDraftStates];
        rows.present()) {
      if (i >= rows.shape[0]) return false;
      const auto [source, row, count] = load_as<std::array<int32_t, 3>>(rows.row(i));
      if (count < 0 || count > tokens || row < 0 || int64_t{row} + count > kept.shape[0] ||
          source >= kept.shape[0])
        return false;
      if (source >= 0) request.known.before = kept.row(source);
      request.known.tokens -= request.drafts = count;
      request.first_draft_state = kept.row(row), request.draft_stride = kept.row(1) - kept.row(0);
    }
    request.known.after = state_at(i, past + request.known.tokens - 1);
    return (request.known.after || !request.known.tokens) && (request.known.before || past == 0);
  };
  const bool valid =
      for_each_request(op.tensors[kStateStarts], std::min(table.shape[0], lengths.width()),
                       op.tensors[kStateOut].shape[0], add);
  if (!valid) team.fail("states: query_starts, a length or a block index is out of range");
  return valid;
}

inline void check_states(const Op& op, int64_t values) {
  op.require(op.need_lines(kStates, "states", kFloats, 2).width() >= values,
             "a block of states is too small");
  op.need_lines(kStateTable, "block_table", only(Dtype::i32), 2);
  op.need_lines(kStateStarts, "query_starts", only(Dtype::i32), 1);
  op.need_lines(kStateLengths, "seq_lens", only(Dtype::i32), 1);
  if (op.tensors[kDraftRows].present()) {
    op.require(op.need_lines(kDraftRows, "draft_rows", only(Dtype::i32), 2).width() == 3,
               "draft_rows must be [requests, 3]");
    op.require(
        op.need_lines(kDraftStates, "draft_states", only(op.tensors[kStates].dtype), 2).width() >=
            values,
        "a row of draft_states is too small");
  }
  op.require(op.ints[0] > 0, "the block size must be positive");
}

}  // namespace cb
