// A list of ops that runs in one parallel region.
#pragma once

#include <vector>

#include "runtime/op.h"

namespace cb {

// A program is a list of 64-bit words, each of which is `base + slope * tokens`. Per op:
//   kernel, chained, tensor count, int count, float count,
//   per tensor: address, dtype, ndim, shape..., stride...
//   ints..., floats as their bits...
// kernels/encoding.py writes them.
class CB_EXPORT Program {
 public:
  // No `slope` means a program of fixed size.
  Program(const int64_t* base, const int64_t* slope, int64_t words);
  explicit Program(std::vector<Op> ops);

  // Throws std::invalid_argument for bad ops or data. If `seconds` is given, each op's time is
  // added to its entry. With `alone`, the calling thread does without the team.
  void run(int64_t tokens, double* seconds = nullptr, bool alone = false);

 private:
  // The ops between two barriers: one team kernel, or a chain of row kernels.
  struct Stage {
    size_t begin, end;
    int64_t rows, rows_at_once;
    int64_t threads;  // How many are worth using; 0 for a team kernel.
  };

  void decode(int64_t tokens);
  void plan();
  void run_on(Team& team, double* seconds) const;

  std::vector<int64_t> base_, slope_;
  int64_t tokens_ = -1;  // What `ops_` was decoded for.
  std::vector<Op> ops_;
  std::vector<Stage> stages_;
  int64_t shared_bytes_ = 0;
};

}  // namespace cb
