// Packs a weight matrix into panels, and reads rows of it back for a tied embedding.
#include "kernels/equalize.h"
#include "kernels/quantize.h"

namespace cb {
namespace {

// Sizes: int64[2], which receives the bytes of the packed weight and of a prepared row.
void check_sizes(Op& op) {
  Matrix(op).check(op);
  op.require(op.need_lines(0, "sizes", only(Dtype::i64), 2).width() == 2, "there are two sizes");
}

void run_sizes(const Op& op, Team&, Part part) {
  const Matrix matrix(op);
  for (int64_t row = part.rows.begin; row < part.rows.end; ++row)
    store_as(op.tensors[0].row(row), std::array<int64_t, 2>{matrix.bytes(), matrix.row_bytes()});
}

enum { kPacked, kWeight };

template <class T>
void pack_floats(const Tensor& weight, int64_t first, int outputs, T* panel) {
  // In stretches, so that the lines being filled stay in L1.
  constexpr int64_t kStretch = 256;
  for (int64_t start = 0; start < weight.width(); start += kStretch)
    for (int output = 0; output < outputs; ++output) {
      const T* row = reinterpret_cast<const T*>(weight.row(first + output));
      for (int64_t k = start; k < std::min(start + kStretch, weight.width()); ++k)
        panel[FloatFormat<T>::slot(output, k)] = row[k];
    }
}

// Fills one half of a panel. Returns false if a weight is not finite.
template <class Form>
bool pack_integers(const Tensor& weight, const float* input_scales, int64_t first, int half,
                   char* panel) {
  const int64_t lanes = std::min<int64_t>(kLanes, weight.shape[0] - first);
  for (int64_t start = 0; start < weight.width(); start += Form::kRun) {
    const int64_t count = std::min<int64_t>(Form::kRun, weight.width() - start);
    alignas(64) float rows[kLanes][Form::kRun] = {};
    for (int lane = 0; lane < lanes; ++lane) {
      const char* line = weight.at((first + lane) * weight.stride[0] + start);
      map(
          count, [](F value, F scale) { return value / (scale == 0 ? splat(1) : scale); },
          rows[lane], read_line(weight.dtype, line, count, rows[lane]), input_scales + start);
      rotate(rows[lane], Form::padded(count));
    }
    F weights[Form::kRun / kLanes][kLanes];
    I not_finite = {};
    for (int i = 0; i < Form::padded(count) / kLanes; ++i) {
      for (int lane = 0; lane < kLanes; ++lane) {
        weights[i][lane] = load(rows[lane] + i * kLanes);
        not_finite |= ~(abs(weights[i][lane]) < kInfinity);
      }
      transpose(weights[i]);
    }
    if (any(not_finite)) return false;
    GroupQuantizer<Form>::write(reinterpret_cast<F*>(weights), Form::padded(count),
                                panel + Form::stream_at(start / Form::kRun), half);
  }
  return true;
}

void check_pack(Op& op) {
  const Matrix matrix(op);
  matrix.check_packed(op, kPacked);
  op.require(!matrix.repacked() && !matrix.slots, "this format is for repack");
  const unsigned dtypes = matrix.rotated() ? kFloats : only(Dtype(matrix.format));
  const Tensor& weight = op.need_lines(kWeight, "the weight", dtypes, 2);
  op.require(weight.shape[0] == matrix.outputs && weight.width() == matrix.inputs,
             "the weight must be [outputs, inputs]");
}

// Panels are shared out as in the product, so each is first touched on the node that will read it.
void run_pack(const Op& op, Team& team) {
  const Matrix matrix(op);
  const Tensor& weight = op.tensors[kWeight];
  float* input_scales = matrix.input_scales(op.tensors[kPacked].data);
  if (matrix.rotated()) choose_input_scales(weight, input_scales, team);
  matrix.visit([&](auto form) {
    using Form = decltype(form);
    team.for_each(matrix.panels(), [&](int64_t p) {
      char* panel = op.tensors[kPacked].data + p * matrix.panel_bytes();
      std::memset(panel, 0, matrix.panel_bytes());
      if constexpr (Form::kRotated) {
        for (int half = 0; half < 2; ++half)
          if (!pack_integers<Form>(weight, input_scales, p * kPanel + half * kLanes, half, panel))
            team.fail("a weight that holds NaN or infinity cannot be quantized");
      } else if constexpr (!Form::kRepacked) {
        pack_floats(weight, p * kPanel, std::min<int64_t>(kPanel, matrix.outputs - p * kPanel),
                    reinterpret_cast<typename Form::Element*>(panel));
      }
    });
  });
}

enum { kOut, kIds, kTable };

template <class Form>
void unpack_row(Form form, const char* panel, int output, int64_t inputs, float* to) {
  if constexpr (Form::kQuantized) {
    for (int64_t start = 0; start < inputs; start += Form::kRun) {
      const int64_t count = std::min<int64_t>(Form::kRun, inputs - start);
      float values[Form::kRun];
      if constexpr (Form::kRotated)
        form.read_run(panel, start / Form::kRun, output, Form::padded(count), values);
      else
        form.read_run(panel, start / Form::kRun, output, values);
      std::copy_n(values, count, to + start);
    }
  } else if constexpr (Form::kRepacked) {
    for (int64_t k = 0; k < inputs; k += kLanes) {
      const auto& group = reinterpret_cast<const typename Form::Group*>(panel)[k / Form::kGroup];
      F16 some[kLanes];
      for (int i = 0; i < kLanes; ++i)
        some[i] = kE4M3.widen(group.codes[k % Form::kGroup + i][output]);
      store_some(to + k, load(some) * group.scales[output], inputs - k);
    }
  } else {
    const auto* weights = reinterpret_cast<const typename Form::Element*>(panel);
    for (int64_t k = 0; k < inputs; k += kLanes) {
      typename Form::Element some[kLanes];
      for (int i = 0; i < kLanes; ++i)
        some[i] = weights[Form::slot(output, std::min(k + i, inputs - 1))];
      store_some(to + k, load(some), inputs - k);
    }
  }
}

void check_embedding(Op& op) {
  const Matrix matrix(op);
  matrix.check_packed(op, kTable);
  const Tensor& out = op.need_lines(kOut, "out", kFloats, 2);
  op.require(out.width() == matrix.inputs, "out must be as wide as the table");
  op.require(op.need(kIds, "ids", kIndices, 1).width() == out.shape[0], "each row needs one id");
  op.nanoseconds = out.numel();
}

void run_embedding(const Op& op, Team& team, Part part) {
  const Matrix matrix(op);
  const Tensor &out = op.tensors[kOut], &ids = op.tensors[kIds];
  float* spare = team.scratch<float>(matrix.inputs + matrix.slots);
  for (int64_t row = part.rows.begin; row < part.rows.end; ++row) {
    const int64_t id = ids.index(row * ids.step()) - op.ints[3];
    if (op.ints[4] && (id < 0 || id >= matrix.outputs)) {
      std::memset(out.row(row), 0, matrix.inputs * size_of(out.dtype));
      continue;
    }
    if (id < 0 || id >= matrix.outputs) return team.fail("embedding: an id lies outside the table");
    const char* panel = op.tensors[kTable].data + id / kPanel * matrix.panel_bytes();
    float* to = line_target(out.dtype, out.row(row), spare);
    float* slots = matrix.slots ? spare + matrix.inputs : to;
    matrix.visit([&](auto form) { unpack_row(form, panel, id % kPanel, matrix.depth(), slots); });
    const int32_t* order = matrix.order(op.tensors[kTable].data);
    for (int64_t k = 0; k < matrix.slots; ++k)
      if (uint32_t(order[k]) < matrix.inputs) to[order[k]] = slots[k];
    if (matrix.rotated())
      map(
          matrix.inputs, [](F value, F scale) { return value * scale; }, to, to,
          matrix.input_scales(op.tensors[kTable].data));
    write_line(out.dtype, out.row(row), matrix.inputs, to);
  }
}

const Register sizes({"packed_sizes", 1, 1, check_sizes, nullptr, run_sizes});
const Register pack({"pack", 1 << kPacked, 0, check_pack, run_pack, nullptr});
// After the matrix's ints: the id of its first row; whether it is a shard, so other ids give zeros.
const Register embedding({"embedding", 1 << kOut, 2, check_embedding, nullptr, run_embedding});

}  // namespace
}  // namespace cb
