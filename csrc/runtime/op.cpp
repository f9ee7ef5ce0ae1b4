#include "runtime/op.h"

#include <stdexcept>
#include <string>

namespace cb {
namespace {

constexpr const char* kDtypeNames[] = {"float32", "bfloat16", "float16", "int32",
                                       "int64",   "uint8",    "float64", "bool"};

std::string describe(const Tensor& tensor) {
  if (!tensor.present()) return "none";
  std::string text = kDtypeNames[static_cast<int>(tensor.dtype)];
  for (int d = 0; d < tensor.ndim; ++d) text += (d ? ", " : "[") + std::to_string(tensor.shape[d]);
  return text + "]";
}

[[noreturn]] void reject(const Op& op, const std::string& rule) {
  size_t count = op.tensors.size();
  while (count > 1 && !op.tensors[count - 1].present()) --count;
  std::string text = std::string(op.kernel->name) + ": " + rule;
  for (size_t i = 0; i < count; ++i) text += (i ? ", " : "; got ") + describe(op.tensors[i]);
  throw std::invalid_argument(text);
}

}  // namespace

void Op::require(bool holds, const char* rule) const {
  if (!holds) reject(*this, rule);
}

const Tensor& Op::need(int i, const char* name, unsigned dtypes, int ndim) const {
  const Tensor& tensor = tensors[i];
  if (!tensor.present()) reject(*this, std::string(name) + " is missing");
  if (ndim != kAnyDims && tensor.ndim != ndim)
    reject(*this, std::string(name) + " must have " + std::to_string(ndim) + " dimension(s)");
  if (!(dtypes & only(tensor.dtype))) {
    std::string allowed;
    for (size_t d = 0; d < std::size(kDtypeNames); ++d)
      if (dtypes >> d & 1) allowed += (allowed.empty() ? "" : " or ") + std::string(kDtypeNames[d]);
    reject(*this, std::string(name) + " must be " + allowed);
  }
  return tensor;
}

const Tensor& Op::need_lines(int i, const char* name, unsigned dtypes, int ndim) const {
  const Tensor& tensor = need(i, name, dtypes, ndim);
  if (!tensor.dense(tensor.ndim - 1))
    reject(*this, std::string(name) + " must have stride 1 in its last dimension");
  return tensor;
}

void Op::allow_vector(int i, const char* name, unsigned dtypes, int64_t length) const {
  if (tensors[i].present() && need_lines(i, name, dtypes, 1).width() != length)
    reject(*this, std::string(name) + " must have " + std::to_string(length) + " elements");
}

}  // namespace cb
