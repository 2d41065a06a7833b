#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "headrace/core/list.hpp"
#include "headrace/core/options.hpp"
#include "headrace/core/poller.hpp"
#include "headrace/transport/rdma/protection_domain.hpp"

namespace headrace::detail::rdma {

/// Says how a device opens a chunk's source to the peer.
enum class Lending : std::uint8_t {
  /// By a type-2 memory window. All rails share one protection domain.
  windows,
  /// By a registration of just that range. Each rail has a protection domain of its own.
  ranges,
  /// By the lasting registration of its whole region. All rails share one protection domain.
  regions,
};

/// Takes what a device reports about one rail. It must outlive the queues that are made with it.
struct DeviceListener : Hook<> {
  DeviceListener(Callback<> completion, Callback<Failure> fault, Callback<std::uint8_t> port_down) noexcept
      : on_completion{completion}, on_fault{fault}, on_port_down{port_down} {}

  /// An armed completion queue has got a completion.
  Callback<> on_completion;
  /// A queue of the rail, or the whole device, has stopped for good.
  Callback<Failure> on_fault;
  Callback<std::uint8_t> on_port_down;
};

/// Opens one NIC for one node, and reads its events. rdma_cm has a context of its own for it, but that one is
/// shared by all threads, and is unusable in a forked child.
class Device {
 public:
  /// Throws if the device is unusable. The options must outlive it.
  Device(Poller& poller, ibv_device& device, const RdmaOptions& options)
      : name_{::ibv_get_device_name(&device)},
        iwarp_{device.transport_type == IBV_TRANSPORT_IWARP},
        options_{options},
        context_{"cannot open it", [&] { return ::ibv_open_device(&device); }},
        channel_{"cannot create a completion channel", [&] { return ::ibv_create_comp_channel(context()); }},
        channel_watch_{poller, Callback<std::uint32_t>::to<&Device::on_channel_readable>(this)},
        async_watch_{poller, Callback<std::uint32_t>::to<&Device::on_async_readable>(this)} {
    if (const int error = ::ibv_query_device(context(), &limits_))
      throw system_failure("cannot query it", error);
    if (limits_.max_qp_wr < min_work_requests || limits_.max_cqe < 8 * min_work_requests ||
        limits_.max_qp_rd_atom < 1 || limits_.max_qp_init_rd_atom < 1) {
      throw Error{Errc::no_transport, "its queues are too short, or it has no RDMA READ"};
    }
    probe_capabilities();
    channel_watch_.set(channel_.fd(), EPOLLIN);
    async_watch_.set(context()->async_fd, EPOLLIN);
  }

  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  [[nodiscard]] const std::string& name() const noexcept { return name_; }
  [[nodiscard]] bool iwarp() const noexcept { return iwarp_; }
  [[nodiscard]] ibv_context* context() const noexcept { return context_.get(); }
  [[nodiscard]] const ibv_device_attr& limits() const noexcept { return limits_; }
  [[nodiscard]] Lending lending() const noexcept { return lending_; }

  /// Soft-RoCE's retransmission has faults, which `SendQueue` and `ReadInitiator` work around.
  [[nodiscard]] bool soft_roce() const noexcept {
    return !iwarp_ && (limits_.vendor_id == 0xffffff || limits_.vendor_id == 0);
  }

  /// Soft-iWARP completes a SEND before the READs ahead of it, which `SendQueue` works around.
  [[nodiscard]] bool soft_iwarp() const noexcept { return iwarp_ && limits_.vendor_id == 0x626d74; }

  /// Makes a domain whose registrations have `access`, besides what a READ's destination needs.
  [[nodiscard]] std::shared_ptr<ProtectionDomain> create_domain(unsigned access = 0) const {
    // On iWARP the reply to a READ is a remote write.
    if (iwarp_) access |= IBV_ACCESS_REMOTE_WRITE;
    return std::make_shared<ProtectionDomain>(context(), access, options_.wipe_on_fork);
  }

  [[nodiscard]] std::shared_ptr<ProtectionDomain> domain_for_rail() const {
    return shared_domain_ ? shared_domain_ : create_domain();
  }

  /// A port that cannot be queried is given as down.
  [[nodiscard]] ibv_port_attr port(std::uint8_t number) const noexcept {
    ibv_port_attr attributes{};
    if (::ibv_query_port(context(), number, &attributes) != 0) attributes.state = IBV_PORT_DOWN;
    return attributes;
  }

  /// Throws unless some port is up.
  void require_active_port() const {
    for (int number = 1; number <= limits_.phys_port_cnt; ++number) {
      if (port(static_cast<std::uint8_t>(number)).state == IBV_PORT_ACTIVE) return;
    }
    throw Error{system_code(ENETDOWN), limits_.phys_port_cnt == 1 ? "port 1 is down" : "every port is down"};
  }

  /// A device that was removed has to be opened again if it comes back.
  [[nodiscard]] bool is_present() const noexcept {
    ibv_port_attr attributes{};
    return ::ibv_query_port(context(), 1, &attributes) == 0;
  }

  /// Returns the GIDs of all its ports.
  [[nodiscard]] std::vector<ibv_gid_entry> gids() const {
    std::size_t room = 0;
    for (int number = 1; number <= limits_.phys_port_cnt; ++number)
      room += static_cast<std::size_t>(port(static_cast<std::uint8_t>(number)).gid_tbl_len);
    // The kernel takes a table of less than 64 KiB.
    std::vector<ibv_gid_entry> entries(std::min<std::size_t>(room, 2047));
    const ssize_t count = ::ibv_query_gid_table(context(), entries.data(), entries.size(), 0);
    entries.resize(static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
    return entries;
  }

  /// The listener then hears of the device's ports, and of its end.
  void add_listener(DeviceListener& listener) noexcept { listeners_.push_back(listener); }

  [[nodiscard]] Cq create_cq(std::size_t entries, DeviceListener* listener) const {
    Cq cq{::ibv_create_cq(context(), static_cast<int>(entries), listener, channel_.get(), 0)};
    if (!cq) throw pinning_failure("cannot create a completion queue of", 64 * entries);
    return cq;
  }

  /// Gives the depth of a send queue for payload. The completion queue of a rail has room for several.
  [[nodiscard]] std::uint32_t queue_depth() const noexcept {
    return static_cast<std::uint32_t>(std::min({limits_.max_qp_wr, limits_.max_cqe / 8, 256}));
  }

  /// Sets `capacity` to what the device gave, which may be less inline data than it asked for. The queue
  /// pair's events go to the listener of `cq`. It may throw.
  static Qp create_qp(const ProtectionDomain& domain, ibv_cq* cq, ibv_qp_cap& capacity) {
    Qp created = try_create_qp(domain, cq, capacity);
    if (!created) throw pinning_failure("cannot create a queue pair of", 128 * kib);
    return created;
  }

  /// Passes the asynchronous events that have come to their listeners.
  void read_async_events() {
    ibv_async_event event{};
    while (::ibv_get_async_event(context(), &event) == 0) {
      // Destroying a queue would block on an event that is not acknowledged. No listener destroys one.
      ::ibv_ack_async_event(&event);
      on_async_event(event);
    }
    // A device that has been removed reports an error for ever.
    if (errno != EAGAIN && errno != EINTR) async_watch_.stop();
  }

  static constexpr std::uint32_t max_inline = 220;
  /// A device with shorter queues is not used.
  static constexpr int min_work_requests = 32;

 private:
  /// Returns null and sets `errno` on failure.
  static Qp try_create_qp(const ProtectionDomain& domain, ibv_cq* cq, ibv_qp_cap& capacity) noexcept {
    // No query tells the inline limit, and asking for too much fails.
    for (const std::uint32_t inline_bytes : {max_inline, 96U, 48U, 0U}) {
      if (inline_bytes > capacity.max_inline_data) continue;
      ibv_qp_init_attr wanted{};
      wanted.qp_context = cq->cq_context;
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

  void probe_capabilities() {
    auto domain = create_domain(options_.trusted_peers ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_MW_BIND);
    const Cq cq = create_cq(4, nullptr);
    ibv_qp_cap capacity{1, 1, 1, 1, 0};
    if (!try_create_qp(*domain, cq.get(), capacity)) {
      if (errno == ENOMEM) throw pinning_failure("cannot create a queue pair of", 64 * kib);
      throw system_failure("it has no reliable connected queue pairs");
    }
    constexpr unsigned type_2 = IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
    if (options_.trusted_peers) {
      lending_ = Lending::regions;
    } else if (!iwarp_ && (limits_.device_cap_flags & type_2) != 0 &&
               Mw{::ibv_alloc_mw(domain->pd(), IBV_MW_TYPE_2)}) {
      lending_ = Lending::windows;
    }
    if (lending_ != Lending::ranges) shared_domain_ = std::move(domain);
  }

  void on_channel_readable(std::uint32_t /*events*/) {
    ibv_cq* cq = nullptr;
    for (void* listener = nullptr; ::ibv_get_cq_event(channel_.get(), &cq, &listener) == 0;) {
      // The event is acknowledged at once, since destroying the queue would block on it.
      ::ibv_ack_cq_events(cq, 1);
      static_cast<DeviceListener*>(listener)->on_completion();
    }
    // A device that has been removed reports an error for ever.
    if (errno != EAGAIN && errno != EINTR) channel_watch_.stop();
  }

  void on_async_readable(std::uint32_t /*events*/) { read_async_events(); }

  void on_async_event(const ibv_async_event& event) {
    const auto report = [&](void* listener) {
      static_cast<DeviceListener*>(listener)->on_fault(
          {Errc::peer_lost, name_ + " reports: " + ::ibv_event_type_str(event.event_type)});
    };
    switch (event.event_type) {
      case IBV_EVENT_QP_FATAL:
      case IBV_EVENT_QP_REQ_ERR:
      case IBV_EVENT_QP_ACCESS_ERR: return report(event.element.qp->qp_context);
      case IBV_EVENT_CQ_ERR: return report(event.element.cq->cq_context);
      case IBV_EVENT_DEVICE_FATAL:
        return listeners_.for_each([&](DeviceListener& listener) { report(&listener); });
      case IBV_EVENT_PORT_ERR:
        return listeners_.for_each([&](DeviceListener& listener) {
          listener.on_port_down(static_cast<std::uint8_t>(event.element.port_num));
        });
      default: return;
    }
  }

  /// Keeps the context's second descriptor from forked children. Closing the context closes it.
  struct AsyncEventFd {
    explicit AsyncEventFd(int raw) : fd{Fd::open_foreign([raw] { return raw; })} {
      ::fcntl(raw, F_SETFL, ::fcntl(raw, F_GETFL) | O_NONBLOCK);
    }
    AsyncEventFd(const AsyncEventFd&) = delete;
    AsyncEventFd& operator=(const AsyncEventFd&) = delete;
    ~AsyncEventFd() {
      fd.close_with([] {});
    }
    Fd fd;
  };

  std::string name_;
  bool iwarp_;
  const RdmaOptions& options_;
  Context context_;
  AsyncEventFd async_event_fd_{context()->async_fd};
  CompletionChannel channel_;
  Watch channel_watch_;
  Watch async_watch_;
  ibv_device_attr limits_{};
  Lending lending_ = Lending::ranges;
  std::shared_ptr<ProtectionDomain> shared_domain_;
  List<DeviceListener> listeners_;
};

}  // namespace headrace::detail::rdma
