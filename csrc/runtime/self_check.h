// A guard against a miscompiled variant, or a CPU or hypervisor that claims more than it can do.
#pragma once

#include <string>

#include "runtime/op.h"

namespace cb {

// Runs small products, attention and element-wise kernels on `variant` and on generic, and throws
// std::runtime_error if they disagree. It takes a few milliseconds, and starts no thread.
CB_EXPORT void self_check(const std::string& variant);

}  // namespace cb
