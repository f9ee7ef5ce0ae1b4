#include "kernels/half_product.h"

#include "kernels/unit.h"

namespace cb {

#ifdef CB_HALF_PRODUCTS
bool has_half_products() { return true; }

void multiply_halves(int64_t rows, int64_t panels, const BF16* a, int64_t a_stride, const BF16* w,
                     int64_t panel_stride, int64_t depth, float* c, int64_t c_stride, bool add,
                     const Prefetch& next) {
  FloatUnit<BF16>::multiply(rows, panels, a, a_stride, w, panel_stride, depth, c, c_stride, add,
                            next);
}
#else
bool has_half_products() { return false; }

void multiply_halves(int64_t, int64_t, const BF16*, int64_t, const BF16*, int64_t, int64_t, float*,
                     int64_t, bool, const Prefetch&) {
  __builtin_trap();
}
#endif

}  // namespace cb
