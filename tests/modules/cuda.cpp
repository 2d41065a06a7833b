// Only the modules that link this file include cuda.hpp.
#include "headrace/cuda.hpp"

#include "modules/module.hpp"

namespace modules {

void register_with_cuda(const headrace::Buffer& pinned) { headrace::register_with_cuda(pinned); }

}  // namespace modules
