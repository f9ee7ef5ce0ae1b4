// Weights that are already quantized are packed a band of rows at a time.
#pragma once

#include "kernels/weights.h"

namespace cb {

struct Band {
  char* packed;
  int64_t first, rows;
};

// Calls body(row of the band, output of the panel, panel) for each row.
template <class Body>
void for_each_row(const Matrix& matrix, Band band, Team& team, Body&& body) {
  const int64_t end = band.first + band.rows, panel_bytes = matrix.panel_bytes();
  team.for_each(ceil_div(end, kPanel) - band.first / kPanel, [&](int64_t unit) {
    const int64_t p = band.first / kPanel + unit, stop = std::min((p + 1) * kPanel, end);
    for (int64_t row = std::max(p * kPanel, band.first); row < stop; ++row)
      body(row - band.first, row % kPanel, band.packed + p * panel_bytes);
  });
}

// The same, to write. The band at row 0 must come first, since it clears the matrix and stores the
// order of its slots.
template <class Body>
void fill_band(const Matrix& matrix, Band band, const Tensor& order, Team& team, Body&& body) {
  if (band.first == 0) {
    // Panels are shared out as in the product, so each is first touched on the node that reads it.
    const int64_t bytes = matrix.panel_bytes();
    team.for_each(matrix.panels(),
                  [&](int64_t p) { std::memset(band.packed + p * bytes, 0, bytes); });
    if (team.thread() == 0 && order.present())
      std::memcpy(matrix.order(band.packed), order.data, order.width() * 4);
    team.barrier();
  }
  for_each_row(matrix, band, team, body);
}

}  // namespace cb
