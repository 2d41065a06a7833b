#include "fabric/harness/site.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <headrace/transport/fabric.hpp>
#include <headrace/transport/tcp.hpp>

#include "cuda/harness/optional.hpp"
#include "support/key.hpp"
#include "support/link.hpp"

namespace test {
namespace {

std::string variable_or_empty(const char* name) {
  const char* const value = secure_getenv(name);
  return value != nullptr ? value : "";
}

std::vector<std::string> handlers_and_environment() {
  std::vector<std::string> state;
  for (int number = 1; number < NSIG; ++number) {
    struct sigaction action{};
    ::sigaction(number, nullptr, &action);
    state.push_back(std::to_string(reinterpret_cast<std::uintptr_t>(action.sa_handler)));
  }
  for (char* const* entry = environ; *entry != nullptr; ++entry) state.emplace_back(*entry);
  return state;
}

bool& loading_was_clean() {
  static bool clean = false;
  return clean;
}

Backend survey_fabric() {
  Backend backend = Backend::of<hr::Node<hr::Fabric>>();
  backend.options.fabric = {variable_or_empty("HEADRACE_FABRIC_PROVIDER"),
                            variable_or_empty("HEADRACE_FABRIC_DEVICES")};
  backend.rails = {"fabric"};
  backend.has_providers = true;
  const std::vector<std::string> before = handlers_and_environment();
  backend.missing = thrown_by([&] { return backend.node(); }).text;
  loading_was_clean() = handlers_and_environment() == before;
  if (!backend.missing.empty()) return backend;

  // A report reads "libfabric 1.17, provider efa, rdmap0-rdm, rdmap1-rdm", with devices only for a NIC.
  const std::string report = backend.node().report().front().detail;
  const std::string rest = report.substr(report.find("provider ") + 9);
  backend.detail = rest.substr(0, rest.find(','));
  const bool nic = backend.detail != rest;
  if (nic) {
    // The suite expects one rail for each transport.
    const std::string devices = rest.substr(backend.detail.size() + 2);
    backend.options.fabric.devices = devices.substr(0, devices.find(','));
    backend.offloading = "fabric";
    backend.stages_raw_spans = true;
  } else {
    backend.copies = {.at_sender = backend.detail == "shm" ? 0U : 1U, .at_receiver = 1};
  }
  backend.polls_when_idle = true;
  if (shim::Control* const shim = fabric_shim()) {
    shim->device_alias = &device_alias;
    shim->dma_buf_address = &dma_buf_address;
  }
  return variable_or_empty("HEADRACE_FABRIC_WITH_TCP").empty() ? backend : beside_tcp(backend);
}

}  // namespace

Backend fabric_backend() {
  static const Backend surveyed = survey_fabric();
  return surveyed;
}

Backend beside_tcp(Backend backend) {
  backend.factory = &make_node<hr::Node<hr::Fabric, hr::Tcp>>;
  backend.rails = {"fabric", "tcp"};
  backend.options.key = some_key();
  backend.copies = {.at_sender = 1, .at_receiver = 1};
  return backend;
}

shim::Control* fabric_shim() {
  void* const library = ::dlopen("libfabric.so.1", RTLD_NOW | RTLD_NOLOAD);
  void* const getter = library != nullptr ? ::dlsym(library, shim::control_symbol) : nullptr;
  return getter != nullptr ? reinterpret_cast<shim::Control* (*)()>(getter)() : nullptr;
}

bool loading_left_process_alone() { return loading_was_clean(); }

}  // namespace test

// libfabric 1.17's tcp provider leaks the memory of a connection that is half made when its endpoint closes.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming,cert-dcl37-c,cert-dcl51-cpp)
extern "C" const char* __lsan_default_suppressions() { return "leak:libfabric.so\n"; }
