// Loops that do nothing but read memory, to find this machine's bandwidth.
#include "kernels/lines.h"

namespace cb {
namespace {

enum { kOut, kData };

void check_read(Op& op) {
  const Tensor& data = op.need(kData, "data", only(Dtype::i32), 2);
  op.require(data.dense() && data.width() % 1024 == 0, "a row of data must be whole 4 KiB pages");
  op.require(op.need_lines(kOut, "out", only(Dtype::i32), 1).width() == data.shape[0],
             "out must have one value per row");
}

// XORs each row, reading it as several streams at once: the best count differs between CPUs.
template <int Streams>
void run_read(const Op& op, Team& team) {
  const Tensor& data = op.tensors[kData];
  const int64_t length = data.width() * 4 / Streams, ahead = op.ints[0];
  team.for_each(data.shape[0], [&](int64_t row) {
    U folded[Streams] = {};
    for (const char *at = data.row(row), *end = at + length; at < end; at += 64) {
      CB_UNROLL
      for (int s = 0; s < Streams; ++s) {
        __builtin_prefetch(at + s * length + ahead);
        CB_UNROLL
        for (size_t i = 0; i < 64; i += sizeof(U)) folded[s] ^= load_as<U>(at + s * length + i);
      }
    }
    for (int s = 1; s < Streams; ++s) folded[0] ^= folded[s];
    op.tensors[kOut].as<uint32_t>()[row] = reduce(folded[0], [](U a, U b) { return a ^ b; });
  });
}

// Ints: how many bytes ahead to prefetch.
const Register read_1({"read_1", 1 << kOut, 0, check_read, run_read<1>, nullptr});
const Register read_2({"read_2", 1 << kOut, 0, check_read, run_read<2>, nullptr});
const Register read_4({"read_4", 1 << kOut, 0, check_read, run_read<4>, nullptr});
const Register read_8({"read_8", 1 << kOut, 0, check_read, run_read<8>, nullptr});

}  // namespace
}  // namespace cb
