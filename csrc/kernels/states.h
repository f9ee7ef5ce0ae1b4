// Finds each request's recurrent state, in a tensor [blocks, values].
//
// A block holds the state after the last token that falls into it. A step reads the block of the
// token before it and writes that of its last token, so a cached prefix keeps its state.
#pragma once

#include <vector>

#include "kernels/lines.h"
#include "kernels/requests.h"

namespace cb {

// What the tensors of every such kernel start with. Its first int is the block size.
enum { kStateOut, kStates, kStateTable, kStateStarts, kStateLengths, kStateInputs };

struct StateRequest {
  int64_t first_token, tokens;
  const char* before;  // Null at the start of a sequence.
  char* after;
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
    requests.push_back({first, tokens, state_at(i, past - 1), state_at(i, past + tokens - 1)});
    return requests.back().after && (requests.back().before || past == 0);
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
  op.require(op.ints[0] > 0, "the block size must be positive");
}

}  // namespace cb
