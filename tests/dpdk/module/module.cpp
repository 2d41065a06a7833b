// This is built as a Python extension would be: header-only, with hidden visibility, on the shared DPDK.
#include <headrace/headrace.hpp>
#include <headrace/transport/dpdk.hpp>

namespace {

headrace::AnyNode make_dpdk_node(const headrace::Options& options) {
  return headrace::Node<headrace::Dpdk>{options};
}

}  // namespace

extern "C" [[gnu::visibility("default")]] const auto headrace_dpdk_module_factory = &make_dpdk_node;
