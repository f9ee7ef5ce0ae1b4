// A list of ops that runs in one parallel region.
#pragma once

#include <vector>

#include "runtime/plan.h"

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

  enum class Threads {
    kAll,
    kAsManyAsPay,
    kCallerAlone,  // It may do so while the team is busy.
  };

  // Throws std::invalid_argument for bad ops or data, and std::bad_alloc. If `seconds` is given,
  // each op's time is added to its entry. An epilogue's time goes to the op that it follows.
  void run(int64_t tokens, Threads threads = Threads::kAll, double* seconds = nullptr);

 private:
  struct KeptPlan {
    int64_t tokens = -1;
    int threads = 0;
    Plan plan;
  };

  // Drafts change the token count at every step, so small counts each keep a plan of about 1 MiB.
  // Larger ones share the plan at index 0: beside their steps, planning again costs nothing.
  static constexpr int64_t kMostKeptTokens = 32;

  void decode(int64_t tokens, std::vector<Op>& ops) const;

  std::vector<int64_t> base_, slope_;
  std::array<KeptPlan, kMostKeptTokens + 1> plans_;
};

}  // namespace cb
