// A block of prepared activations times some panels, in every format.
#include "kernels/product.h"

#include "kernels/coarse_product.h"
#include "kernels/integer_product.h"

namespace cb {
namespace {

// Codes are widened into L1 a piece at a time, and multiplied from there. Nothing is fetched while
// a piece is widened, so with few rows the pieces are short.
void multiply_floats(Float8Format, RowBlock block, const char* first, int64_t panels,
                     int64_t panel_bytes, Range terms, int64_t, float* c) {
  using Group = Float8Format::Group;
  constexpr int kGroup = Float8Format::group(), kRun = Float8Format::kRun;
  const int64_t wide = tile_panels(block.rows);
  const int64_t piece = kGroup / wide, step = sizeof(Group) / kGroup + 1;
  const auto* runs = reinterpret_cast<const Float8Format::Run*>(block.runs);
  alignas(64) F16 widened[kGroup * kPanel];
  alignas(64) float dots[kRowBlock * kPanel];
  for (int64_t begin = terms.begin; begin < terms.end; begin += kGroup) {
    const int64_t offset = begin / kGroup * sizeof(Group),
                  end = std::min(begin + kGroup, terms.end);
    const auto group = [&](int64_t p) {
      return reinterpret_cast<const Group*>(first + p * panel_bytes + offset);
    };
    for (int64_t start = 0; start < panels; start += wide) {
      const int64_t count = std::min(wide, panels - start);
      for (int64_t k = begin; k < end; k += piece) {
        for (int64_t p = 0; p < count; ++p)
          kE4M3.widen(group(start + p)->codes[k - begin], piece * kPanel,
                      widened + p * piece * kPanel);
        // Near its end, a stream goes on in the same panel of the thread's next take.
        int64_t next = offset + (k - begin + piece) * step + kStreamAhead;
        next += (start + (next >= panel_bytes) * (panels - 1)) * panel_bytes;
        multiply_panels(block.rows, count, runs[k / kRun * block.rows].values + k % kRun,
                        kConstant<kRun>, widened, piece * kPanel, std::min(piece, end - k), dots,
                        count * kPanel, k > begin, {first + next, panel_bytes, step});
      }
      for (int64_t r = 0; r < block.rows; ++r)
        for (int64_t i = 0; i < count * kPanel; i += kLanes) {
          float* sum = c + r * kSumWidth + start * kPanel + i;
          const F scale = load(group(start + i / kPanel)->scales + i % kPanel);
          store(sum, fma(load(dots + r * count * kPanel + i), scale,
                         begin > terms.begin ? load(sum) : F{}));
        }
    }
  }
}

template <class T>
void multiply_floats(FloatFormat<T> form, RowBlock block, const char* first, int64_t panels,
                     int64_t panel_bytes, Range terms, int64_t all_terms, float* c) {
  using Form = decltype(form);
  const auto* runs = reinterpret_cast<const typename Form::Run*>(block.runs) +
                     terms.begin / Form::kRun * block.rows;
  for (int64_t k = terms.begin; k < terms.end; k += Form::kRun, runs += block.rows) {
    const T* w = reinterpret_cast<const T*>(first) + k * kPanel;
    const T* next = reinterpret_cast<const T*>(first + panels * panel_bytes);
    if (k + Form::kRun < all_terms) next = w + Form::kRun * kPanel;
    if (tile_panels(block.rows) > 1) next = w + kStreamAhead / sizeof(T);
    // Several tiles pass a run, so they fetch all of the next.
    if (in_one_stream<Form>(block.rows))
      next = w + (block.rows > 8 ? Form::kRun * kPanel : kOneStreamAhead / sizeof(T));
    const int64_t depth = Form::padded(std::min<int64_t>(Form::kRun, terms.end - k));
    const Prefetch ahead =
        Prefetch::of(next, panel_bytes / sizeof(T), in_one_stream<Form>(block.rows));
    if constexpr (Form::Unit::kPresent)
      Form::Unit::multiply(block.rows, panels, runs->values, Form::kRun, w, panel_bytes / sizeof(T),
                           depth, c, kSumWidth, k > terms.begin, ahead);
    else
      multiply_panels(block.rows, panels, runs->values, kConstant<Form::kRun>, w,
                      panel_bytes / sizeof(T), depth, c, kSumWidth, k > terms.begin, ahead);
  }
}

template <class Form>
void multiply_part(Form form, RowBlock block, const char* packed, Range panels, Range terms,
                   int64_t all_terms, float* c, bool add) {
  const int64_t panel_bytes = form.panel_bytes(all_terms);
  const char* first = packed + panels.begin * panel_bytes;
  if constexpr (Form::kQuantized) {
    const auto* runs = reinterpret_cast<const typename Form::Run*>(block.runs);
    F sums[kMostPanels * kRowBlock][2];
    std::memset(sums, 0, panels.size() * block.rows * sizeof sums[0]);
    std::conditional_t<kIsCoarse<Form>, CoarseProduct<Form>, IntegerProduct<Form>>::multiply(
        form, block.rows, panels.size(), runs, first, panel_bytes, terms, sums);
    for (int64_t p = 0; p < panels.size(); ++p)
      for (int64_t r = 0; r < block.rows; ++r)
        for (int half = 0; half < 2; ++half) {
          const F sum = sums[p * block.rows + r][half];
          float* to = c + r * kSumWidth + p * kPanel + half * kLanes;
          store(to, add ? load(to) + sum : sum);
        }
  } else {
    alignas(64) float more[kRowBlock * kSumWidth];
    multiply_floats(form, block, first, panels.size(), panel_bytes, terms, all_terms,
                    add ? more : c);
    for (int64_t at = 0; add && at < block.rows * kSumWidth; at += kSumWidth)
      map(panels.size() * kPanel, [](F a, F b) { return a + b; }, c + at, c + at, more + at);
  }
}

}  // namespace

void multiply_rows(const Matrix& matrix, const char* packed, RowBlock block, Range panels,
                   Range terms, float* sums) {
  const int64_t depth = matrix.part_depth();
  matrix.visit([&](auto form) {
    const int64_t together = in_one_stream<decltype(form)>(block.rows) ? 1 : panels.size();
    for (int64_t p = panels.begin; p < panels.end; p += together, sums += together * kPanel)
      for (int64_t k = terms.begin; k < terms.end; k += depth)
        multiply_part(form, block, packed, {p, p + together}, {k, std::min(k + depth, terms.end)},
                      matrix.depth(), sums, k > terms.begin);
  });
}

}  // namespace cb
