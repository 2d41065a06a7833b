#pragma once

#include <fcntl.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include <cerrno>
#include <memory>
#include <string>

#include "headrace/core/error.hpp"
#include "headrace/core/fd.hpp"
#include "headrace/memory/pinning.hpp"

namespace headrace::detail::rdma {

template <auto Destroy>
struct Deleter {
  template <class T>
  void operator()(T* object) const noexcept {
    Destroy(object);
  }
};

using Pd = std::unique_ptr<ibv_pd, Deleter<&::ibv_dealloc_pd>>;
using Cq = std::unique_ptr<ibv_cq, Deleter<&::ibv_destroy_cq>>;
using Qp = std::unique_ptr<ibv_qp, Deleter<&::ibv_destroy_qp>>;
using Mr = std::unique_ptr<ibv_mr, Deleter<&::ibv_dereg_mr>>;
using CmId = std::unique_ptr<rdma_cm_id, Deleter<&::rdma_destroy_id>>;

// `ibv_dealloc_mw` has internal linkage, so it cannot be part of a type.
struct MwDeleter {
  void operator()(ibv_mw* window) const noexcept { ::ibv_dealloc_mw(window); }
};
using Mw = std::unique_ptr<ibv_mw, MwDeleter>;

/// Owns a verbs or rdma_cm object that holds a descriptor, which no forked child may keep.
template <class T, auto Destroy, int T::* Descriptor>
class HandleWithFd {
 public:
  /// Throws an error that starts with `doing` if `create` returns null.
  template <class Create>
  HandleWithFd(const std::string& doing, Create create)
      : fd_{Fd::open_foreign([&] {
          object_ = create();
          return object_ != nullptr ? object_->*Descriptor : -1;
        })} {
    if (object_ == nullptr) throw system_failure(doing);
    ::fcntl(fd(), F_SETFL, ::fcntl(fd(), F_GETFL) | O_NONBLOCK);
  }
  HandleWithFd(const HandleWithFd&) = delete;
  HandleWithFd& operator=(const HandleWithFd&) = delete;
  ~HandleWithFd() {
    fd_.close_with([this] { Destroy(object_); });
  }

  [[nodiscard]] T* get() const noexcept { return object_; }
  [[nodiscard]] int fd() const noexcept { return fd_.get(); }

 private:
  T* object_ = nullptr;
  Fd fd_;
};

using Context = HandleWithFd<ibv_context, &::ibv_close_device, &ibv_context::cmd_fd>;
using CompletionChannel = HandleWithFd<ibv_comp_channel, &::ibv_destroy_comp_channel, &ibv_comp_channel::fd>;
using EventChannel = HandleWithFd<rdma_event_channel, &::rdma_destroy_event_channel, &rdma_event_channel::fd>;

/// After this, the NIC touches no memory for the queue pair.
inline void stop_qp(ibv_qp& qp) noexcept {
  ibv_qp_attr stopped{};
  stopped.qp_state = IBV_QPS_ERR;
  ::ibv_modify_qp(&qp, &stopped, IBV_QP_STATE);
}

/// Makes the error for a call that pins `size` bytes, and so fails when the memlock limit is short.
inline Error pinning_failure(const std::string& doing, std::size_t size, int error = errno) {
  if (error == ENOMEM || error == EPERM) return memlock_error(doing, size, process_bytes("VmPin:"));
  return system_failure(doing + " " + format_size(size), error);
}

}  // namespace headrace::detail::rdma
