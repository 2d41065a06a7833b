#pragma once

#include <dlfcn.h>
#include <rdma/fabric.h>
#include <rdma/fi_errno.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>

#include "headrace/core/error.hpp"
#include "headrace/core/fd.hpp"
#include "headrace/transport/fabric/signal_guard.hpp"

/// Tells whether the headers that are being compiled against have what came in this release.
#define HEADRACE_FABRIC_SINCE(major, minor) \
  FI_VERSION_GE(FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION), FI_VERSION(major, minor))

namespace headrace::detail::fabric {

/// Holds the few calls of libfabric that are not inline. The library is loaded when a node first wants it,
/// and stays. Linking it would run its dependencies' initialisers in every program, and those may install
/// signal handlers and sleep.
class Library {
 public:
  /// Throws if libfabric is missing or too old. Any thread may call it.
  Library() {
    // Providers open sockets at any time, which must not take the numbers of the program's output.
    occupy_standard_descriptors();
    const SignalGuard guard;
    void* const library = ::dlopen("libfabric.so.1", RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (library == nullptr) throw unloadable();
    decltype(&::fi_version) get_version = nullptr;
    find(library, "fi_version", get_version);
    find(library, "fi_getinfo", get_info);
    find(library, "fi_dupinfo", copy_info);
    find(library, "fi_freeinfo", free_info);
    find(library, "fi_fabric", open_fabric);
    find(library, "fi_strerror", describe_error_);
    release_ = get_version();
    if (release_ < FI_VERSION(1, 11))
      throw Error{Errc::no_transport, name() + " is too old; install 1.11 or later"};
  }

  decltype(&::fi_getinfo) get_info = nullptr;
  decltype(&::fi_dupinfo) copy_info = nullptr;
  decltype(&::fi_freeinfo) free_info = nullptr;
  decltype(&::fi_fabric) open_fabric = nullptr;

  /// Gives the newest interface that both the headers and the loaded library have.
  [[nodiscard]] std::uint32_t api() const noexcept {
    return std::min<std::uint32_t>(release_, FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION));
  }

  [[nodiscard]] std::uint32_t release() const noexcept { return release_; }

  [[nodiscard]] std::string name() const {
    return "libfabric " + std::to_string(FI_MAJOR(release_)) + "." + std::to_string(FI_MINOR(release_));
  }

  /// `status` is a call's negative result. libfabric's own numbers lie above the system's.
  [[nodiscard]] Error failure(const std::string& doing, long status) const {
    const auto number = static_cast<int>(-status);
    return {system_code(number < FI_ERRNO_OFFSET ? number : EIO), doing + ": " + describe_error_(number)};
  }

  void check(long status, const char* doing) const {
    if (status < 0) throw failure(doing, status);
  }

 private:
  static Error unloadable() {
    const char* const reason = ::dlerror();
    return {Errc::no_transport, std::string{reason != nullptr ? reason : "libfabric cannot be loaded"} +
                                    "; install libfabric1, or put its folder in LD_LIBRARY_PATH"};
  }

  template <class Call>
  static void find(void* library, const char* name, Call& call) {
    call = reinterpret_cast<Call>(::dlsym(library, name));
    if (call == nullptr) throw unloadable();
  }

  decltype(&::fi_strerror) describe_error_ = nullptr;
  std::uint32_t release_ = 0;
};

using Info = std::unique_ptr<fi_info, decltype(&::fi_freeinfo)>;

struct Close {
  template <class Object>
  void operator()(Object* object) const noexcept {
    ::fi_close(&object->fid);
  }
};

template <class Object>
using Handle = std::unique_ptr<Object, Close>;

}  // namespace headrace::detail::fabric
