// out[i] = table[ids[i]], for a table that is not packed.
#include "kernels/lines.h"

namespace cb {
namespace {

enum { kOut, kIds, kTable };

void check(Op& op) {
  const Tensor& out = op.need_lines(kOut, "out", kFloats, 2);
  op.require(op.need(kIds, "ids", kIndices, 1).width() == out.shape[0], "each row needs one id");
  op.require(op.need_lines(kTable, "table", kFloats, 2).width() == out.width(),
             "out must be as wide as the table");
}

void run(const Op& op, Team& team, Part part) {
  const Tensor &out = op.tensors[kOut], &ids = op.tensors[kIds], &table = op.tensors[kTable];
  float* spare = team.scratch<float>(out.width());
  for (int64_t row = part.rows.begin; row < part.rows.end; ++row) {
    int64_t id = ids.index(row * ids.step());
    if (id < 0 && op.ints[0]) id += table.shape[0];
    if (id < 0 || id >= table.shape[0]) return team.fail("gather: an id lies outside the table");
    write_line(out.dtype, out.row(row), out.width(),
               read_line(table.dtype, table.row(id), out.width(), spare));
  }
}

// Ints: whether a negative id counts from the end.
const Register gather({"gather", 1 << kOut, 2, check, nullptr, run});

}  // namespace
}  // namespace cb
