#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "headrace/core/poller.hpp"
#include "headrace/core/text.hpp"
#include "headrace/transport/rdma/protection_domain.hpp"

namespace headrace::detail::rdma {

/// Calls `visit` with each verbs device of this host.
template <class Visit>
void for_each_device(Visit visit) {
  int count = 0;
  const std::unique_ptr<ibv_device*, Deleter<&::ibv_free_device_list>> list{::ibv_get_device_list(&count)};
  for (int index = 0; list && index < count; ++index) visit(*list.get()[index]);
}

/// Opens one NIC for one node. rdma_cm has a context of its own for it, but that one is shared by all
/// threads, and is unusable in a forked child.
class Device {
 public:
  /// Throws if the device is unusable.
  Device(Poller& poller, ibv_device& device)
      : name_{::ibv_get_device_name(&device)},
        iwarp_{device.transport_type == IBV_TRANSPORT_IWARP},
        context_{"cannot open it", [&] { return ::ibv_open_device(&device); }},
        channel_{"cannot create a completion channel", [&] { return ::ibv_create_comp_channel(context()); }},
        watch_{poller, Callback<std::uint32_t>::to<&Device::on_channel_readable>(this)} {
    if (const int error = ::ibv_query_device(context(), &limits_))
      throw system_failure("cannot query it", error);
    if (limits_.max_qp_wr < min_work_requests || limits_.max_qp_rd_atom < 1 ||
        limits_.max_qp_init_rd_atom < 1) {
      throw Error{Errc::no_transport, "its queues are too short, or it has no RDMA READ"};
    }
    probe_capabilities();
    watch_.set(channel_.fd(), EPOLLIN);
  }

  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  [[nodiscard]] const std::string& name() const noexcept { return name_; }
  [[nodiscard]] bool iwarp() const noexcept { return iwarp_; }
  [[nodiscard]] ibv_context* context() const noexcept { return context_.get(); }
  [[nodiscard]] const ibv_device_attr& limits() const noexcept { return limits_; }
  /// Returns whether type-2 memory windows work. All rails then share one protection domain.
  [[nodiscard]] bool has_windows() const noexcept { return shared_domain_ != nullptr; }

  /// Soft-RoCE's retransmission has faults, which `SendQueue` and `ReadInitiator::issue_read` work around.
  [[nodiscard]] bool soft_roce() const noexcept {
    return limits_.vendor_id == 0xffffff || limits_.vendor_id == 0;
  }

  [[nodiscard]] std::shared_ptr<ProtectionDomain> domain_for_rail() const {
    // On iWARP the reply to a READ is a remote write.
    return has_windows()
               ? shared_domain_
               : std::make_shared<ProtectionDomain>(context(), iwarp_ ? IBV_ACCESS_REMOTE_WRITE : 0);
  }

  /// Throws unless the port is up.
  [[nodiscard]] ibv_port_attr active_port(std::uint8_t number) const {
    ibv_port_attr port{};
    if (const int error = ::ibv_query_port(context(), number, &port))
      throw system_failure("cannot query its port", error);
    if (port.state != IBV_PORT_ACTIVE)
      throw Error{system_code(ENETDOWN), "port " + std::to_string(number) + " is down"};
    return port;
  }

  /// Throws unless some port is up.
  void require_active_port() const {
    for (std::uint8_t number = 1;; ++number) {
      try {
        static_cast<void>(active_port(number));
        return;
      } catch (const Error&) {
        if (number >= limits_.phys_port_cnt) throw;
      }
    }
  }

  /// `on_event` must outlive the queue. It is called when the armed queue gets a completion.
  [[nodiscard]] Cq create_cq(std::size_t entries, Callback<>* on_event) const {
    Cq cq{::ibv_create_cq(context(), static_cast<int>(entries), on_event, channel_.get(), 0)};
    if (!cq) throw pinning_failure("cannot create a completion queue of", 64 * entries);
    return cq;
  }

  /// Returns null and sets `errno` on failure. On success, `capacity` is set to what the device gave.
  static Qp create_qp(const ProtectionDomain& domain, ibv_cq* cq, ibv_qp_cap& capacity) noexcept {
    // No query tells the inline limit, and asking for too much fails.
    for (const std::uint32_t inline_bytes : {220U, 96U, 48U, 0U}) {
      ibv_qp_init_attr wanted{};
      wanted.send_cq = wanted.recv_cq = cq;
      wanted.qp_type = IBV_QPT_RC;
      wanted.cap = capacity;
      wanted.cap.max_inline_data = inline_bytes;
      if (Qp qp{::ibv_create_qp(domain.pd(), &wanted)}) {
        capacity = wanted.cap;
        return qp;
      }
    }
    return nullptr;
  }

 private:
  static constexpr int min_work_requests = 32;

  void probe_capabilities() {
    auto domain = std::make_shared<ProtectionDomain>(context(), IBV_ACCESS_MW_BIND);
    const Cq cq = create_cq(4, nullptr);
    ibv_qp_cap capacity{1, 1, 1, 1, 0};
    if (!create_qp(*domain, cq.get(), capacity)) {
      if (errno == ENOMEM) throw pinning_failure("cannot create a queue pair of", 64 * kib);
      throw system_failure("it has no reliable connected queue pairs");
    }
    constexpr unsigned type_2 = IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
    if (!iwarp_ && (limits_.device_cap_flags & type_2) != 0 &&
        Mw{::ibv_alloc_mw(domain->pd(), IBV_MW_TYPE_2)}) {
      shared_domain_ = std::move(domain);
    }
  }

  void on_channel_readable(std::uint32_t /*events*/) {
    ibv_cq* cq = nullptr;
    for (void* callback = nullptr; ::ibv_get_cq_event(channel_.get(), &cq, &callback) == 0;) {
      // The event is acknowledged at once, since destroying the queue would block on it.
      ::ibv_ack_cq_events(cq, 1);
      (*static_cast<Callback<>*>(callback))();
    }
    // A device that has been removed reports an error for ever.
    if (errno != EAGAIN && errno != EINTR) watch_.stop();
  }

  /// Keeps the context's second descriptor from forked children. Closing the context closes it.
  struct AsyncEventFd {
    explicit AsyncEventFd(int raw) : fd{Fd::open_foreign([raw] { return raw; })} {}
    AsyncEventFd(const AsyncEventFd&) = delete;
    AsyncEventFd& operator=(const AsyncEventFd&) = delete;
    ~AsyncEventFd() {
      fd.close_with([] {});
    }
    Fd fd;
  };

  std::string name_;
  bool iwarp_;
  Context context_;
  AsyncEventFd async_event_fd_{context()->async_fd};
  CompletionChannel channel_;
  Watch watch_;
  ibv_device_attr limits_{};
  std::shared_ptr<ProtectionDomain> shared_domain_;
};

/// Holds a node's devices. Each is opened when a route first leads to it.
class DeviceTable {
 public:
  /// Throws, with each device's reason, unless one is usable.
  explicit DeviceTable(Poller& poller) : poller_{poller} {
    // Older kernels let a fork move registered pages from under the NIC, unless this precedes registration.
    if (::ibv_is_fork_initialized() == IBV_FORK_DISABLED) ::ibv_fork_init();
    std::string skipped;
    for_each_device([&](ibv_device& found) {
      try {
        const Device device{poller_, found};
        device.require_active_port();
        append_item(summary_, device.name());
      } catch (const Error& error) {
        append_item(skipped, std::string{::ibv_get_device_name(&found)} + " is skipped: " + error.what(),
                    "; ");
      }
    });
    if (summary_.empty()) {
      throw Error{Errc::no_transport, skipped.empty()
                                          ? "there is no RDMA device; check `ibv_devices`, and in a "
                                            "container pass /dev/infiniband"
                                          : skipped};
    }
    if (!skipped.empty()) append_item(summary_, skipped, "; ");
  }

  [[nodiscard]] const std::string& summary() const noexcept { return summary_; }

  /// Returns the device that rdma_cm chose for `id`. Throws if it is unusable, or if its port is down.
  std::shared_ptr<Device> device_for(const rdma_cm_id& id) {
    const std::string name = ::ibv_get_device_name(id.verbs->device);
    // A device that was removed and added again has to be opened again.
    std::erase_if(open_, [](const auto& device) { return !is_present(*device); });
    try {
      auto found = std::find_if(open_.begin(), open_.end(),
                                [&](const auto& device) { return device->name() == name; });
      if (found == open_.end())
        found = open_.insert(found, std::make_shared<Device>(poller_, *id.verbs->device));
      static_cast<void>((*found)->active_port(id.port_num));
      return *found;
    } catch (const Error& error) {
      throw Error{error.code(), "the route leads to " + name + ", and " + error.what()};
    }
  }

 private:
  static bool is_present(const Device& device) noexcept {
    ibv_port_attr port{};
    return ::ibv_query_port(device.context(), 1, &port) == 0;
  }

  Poller& poller_;
  std::string summary_;
  std::vector<std::shared_ptr<Device>> open_;
};

}  // namespace headrace::detail::rdma
