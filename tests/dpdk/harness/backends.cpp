#include "dpdk/harness/backends.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>

#include "support/descriptor.hpp"
#include "support/link.hpp"

extern "C" const char* const headrace_dpdk_plugin_path;

namespace test {
namespace {

const DpdkPlugin* load_plugin_copy() {
  return static_cast<const DpdkPlugin*>(
      ::dlsym(load_copy(headrace_dpdk_plugin_path), "headrace_dpdk_plugin"));
}

template <DpdkPlugin::Factory DpdkPlugin::* Member>
Backend from_plugin() {
  Backend backend;
  backend.factory = [](const hr::Options& options) { return (dpdk_plugin().*Member)(options); };
  backend.rails = {"dpdk"};
  backend.copies = {.at_sender = 1, .at_receiver = 2};  // the virtual drivers copy too
  backend.has_runtime = true;
  backend.polls_when_idle = true;
  backend.bulk = 16 * mib;
  backend.shrink *= 4;
  return backend;
}

}  // namespace

// The loader knows a library by its name and its inode, so a copy needs a new one of each.
void* load_copy(const char* path) {
  const Descriptor original{checked(::open(path, O_RDONLY | O_CLOEXEC), "open")};
  const Descriptor copy{checked(::memfd_create("dpdk_plugin", MFD_CLOEXEC), "memfd_create")};
  while (checked(::sendfile(copy.get(), original.get(), nullptr, 64 * mib), "sendfile") > 0) {
  }
  // The descriptor's number may be used again, so each copy's name has one more slash than the last.
  static std::size_t copies = 0;
  ++copies;
  const std::string name =
      "/proc/" + std::to_string(::getpid()) + "/fd" + std::string(copies, '/') + std::to_string(copy.get());
  void* const library = ::dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw std::runtime_error{::dlerror()};
  return library;
}

const DpdkPlugin& dpdk_plugin() {
  static pid_t owner = 0;
  static const DpdkPlugin* loaded = nullptr;
  if (owner != ::getpid()) {
    loaded = load_plugin_copy();
    owner = ::getpid();
  }
  return *loaded;
}

Backend dpdk_backend() { return from_plugin<&DpdkPlugin::swift>(); }

Backend dpdk_cubic_backend() { return from_plugin<&DpdkPlugin::cubic>(); }

Backend dpdk_tcp_backend() {
  Backend backend = from_plugin<&DpdkPlugin::with_tcp>();
  backend.rails = {"dpdk", "tcp"};
  return backend;
}

Backend on_port(hr::DpdkOptions port, Backend backend) {
  backend.options.dpdk = std::move(port);
  return backend;
}

Backend after_first_use(Backend backend) {
  const Link first_use{backend};
  return backend;
}

}  // namespace test
