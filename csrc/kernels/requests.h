// How a step's tokens are divided among its requests.
#pragma once

#include "runtime/op.h"

namespace cb {

// Calls body(request, its first token, its token count) for each that has tokens. Requests are read
// until `query_starts` reaches `tokens`, so it may be longer than the batch. Returns false if it
// does not get there within `most` requests, or as soon as the body does.
template <class Body>
bool for_each_request(const Tensor& query_starts, int64_t most, int64_t tokens, Body&& body) {
  const int32_t* starts = query_starts.as<int32_t>();
  most = most < query_starts.width() ? most : query_starts.width() - 1;
  for (int64_t i = 0, done = 0; done < tokens; done = starts[++i]) {
    if (i >= most || starts[i] != done || starts[i + 1] < done || starts[i + 1] > tokens)
      return false;
    if (starts[i + 1] > done && !body(i, done, starts[i + 1] - done)) return false;
  }
  return true;
}

}  // namespace cb
