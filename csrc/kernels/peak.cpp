// Loops that do nothing but multiply, with each format's instructions, to find this machine's peak.
#include "kernels/coarse_run.h"

namespace cb {
namespace {

// Each returns how many multiply-adds it did.

// Adds 1 * 1 to independent sums. The compiler must not know that `one` is 1.
double spin_floats(int64_t rounds, float one) {
  constexpr int kChains = 2 * kFloatTileRows;
  F sums[kChains], total = {};
  CB_UNROLL
  for (int i = 0; i < kChains; ++i) sums[i] = splat(i);
  for (int64_t round = 0; round < rounds; ++round) {
    CB_UNROLL
    for (int i = 0; i < kChains; ++i) sums[i] = fma(sums[i], splat(one), splat(one));
  }
  CB_UNROLL
  for (int i = 0; i < kChains; ++i) total += sums[i] - float(i);
  return reduce_sum(total);
}

template <class Unit = FloatUnit<BF16>>
double spin_bfloat16(int64_t rounds, float one) {
  if constexpr (Unit::kPresent)
    return Unit::spin(rounds);
  else
    return spin_floats(rounds, one);
}

template <class Dot = Dot4>
double spin_bytes(int64_t rounds, float) {
  using Vector = typename Dot::Vector;
  if constexpr (kHasUnit<Dot>) {
    return CoarseUnit<Dot, RunScaler<256, Offset::kNone>>::spin(rounds);
  } else {
    using Sum = decltype(Dot::multiply(Vector{}, Dot::broadcast(nullptr)));
    typename Dot::Activation zeros[4] = {};
    asm("" : "+m"(zeros));
    const auto a = Dot::broadcast(zeros);
    // A product that is an instruction of its own must depend on its sum, or it leaves the loop.
    return kLanes * Dot::kDepth * spin_chains<Sum, 12>(rounds, [&](Sum& sum) {
             if constexpr (kPairSums || Dot::kDepth == 1)
               sum = Dot::accumulate(sum, sum, a);
             else
               sum = Dot::accumulate(sum, Vector{}, a);
           });
  }
}

void check(Op& op) { op.need_lines(0, "out", only(Dtype::f32), 1); }

template <double (*Spin)(int64_t, float)>
void run(const Op& op, Team& team) {
  team.for_each(op.tensors[0].width(),
                [&](int64_t i) { op.tensors[0].as<float>()[i] = Spin(op.ints[0], op.floats[0]); });
}

// Each value of out gets a count of multiply-adds. Ints: rounds. Floats: 1.
const Register floats({"multiply_float32", 1, 0, check, run<spin_floats>, nullptr});
const Register halves({"multiply_bfloat16", 1, 0, check, run<spin_bfloat16>, nullptr});
const Register bytes({"multiply_int8", 1, 0, check, run<spin_bytes>, nullptr});

}  // namespace
}  // namespace cb
