#pragma once

#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_eq.h>
#include <rdma/fi_rma.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "headrace/transport/fabric/domain.hpp"
#include "headrace/transport/fabric/shm_name.hpp"
#include "headrace/transport/fabric/tcp_sockets.hpp"

#if HEADRACE_FABRIC_SINCE(1, 18)
#include <rdma/fi_ext.h>
#endif

namespace headrace::detail::fabric {

/// Names one posted operation to its completion. It must stay where it is until then, or until the endpoint
/// has closed.
struct Operation {
  enum class Kind : std::uint8_t { send, receive, read };

  /// The provider owns this meanwhile, as `FI_CONTEXT2` demands.
  fi_context2 scratch{};
  Kind kind = Kind::send;
  std::uint32_t slot = 0;
};

struct Completion {
  const Operation* operation = nullptr;
  std::size_t length = 0;
  /// This is zero, or one of libfabric's error numbers.
  int error = 0;
};

/// Says where a peer's memory can be read.
struct RemoteRange {
  std::uint64_t address = 0;
  std::uint64_t key = 0;
  std::uint64_t length = 0;
};

/// Reads the address of an endpoint whose provider uses IP. The result is empty for any other.
inline SocketAddress socket_address_in(const std::string& address) noexcept {
  sockaddr_in6 named{};
  std::memcpy(&named, address.data(), std::min(address.size(), sizeof named));
  return SocketAddress{reinterpret_cast<const sockaddr*>(&named)};
}

/// A reliable datagram endpoint that has one peer. Each rail has its own, because only closing an endpoint
/// stops its work. Operations start and complete in any order. Calls that are not `noexcept` may throw.
class Endpoint {
 public:
  /// No more operations than this may be incomplete at once, since EFA lets a completion queue overrun.
  static constexpr std::size_t max_operations = 256;

  Endpoint(std::shared_ptr<Domain> domain, const Secret& rail)
      : objects_{std::make_shared<Objects>()}, domain_{*domain}, rail_{rail} {
    objects_->domain = std::move(domain);
    const SignalGuard guard;
    open_queues();
    open_endpoint();
    if (domain_.medium() == Medium::shared_memory) ShmPairs::instance().join(rail_, objects_);
  }
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;
  ~Endpoint() { close(); }

  /// After this, the provider touches no memory of this end's by itself.
  void close() noexcept {
    if (!objects_) return;
    std::optional<TcpSockets> sockets;
    if (has_faulty_close()) sockets.emplace(socket_address_in(address_), socket_address_in(peers_address_));
    if (sockets && reads_in_flight_ != 0) fail_reads(*sockets);
    objects_.reset();
    if (domain_.medium() == Medium::shared_memory) ShmPairs::instance().leave(rail_);
  }

  [[nodiscard]] const std::string& address() const noexcept { return address_; }
  [[nodiscard]] std::size_t max_size() const noexcept { return domain_.info()->ep_attr->max_msg_size; }
  /// It is null if the NIC can reach a GPU's memory.
  [[nodiscard]] const char* why_no_gpu() const noexcept { return why_no_gpu_; }
  /// It is null unless the provider may copy what a NIC should read.
  [[nodiscard]] const char* why_reads_copy() const noexcept { return why_reads_copy_; }
  /// Tells whether a peer on this host reads this process's memory without asking the endpoint.
  [[nodiscard]] bool may_be_bypassed() const noexcept { return may_be_bypassed_; }

  /// On `efa-direct` this must come before the peer's first read, too.
  void set_peer(const std::string& address) {
    if (domain_.medium() == Medium::shared_memory) {
      check_shm_address(address);
    } else if (address.size() != address_.size()) {
      throw Error{Errc::protocol_violation, "the peer's address is malformed"};
    }
    const int count = ::fi_av_insert(objects_->av.get(), address.data(), 1, &peer_, 0, nullptr);
    domain_.library().check(count == 0 ? -FI_EADDRNOTAVAIL : count, "cannot use the peer's address");
    peers_address_ = address;
  }

  /// The peer has mapped a shared-memory endpoint by now, so a process that is killed need not leave its
  /// file.
  void on_peer_answered() const {
    if (domain_.medium() == Medium::shared_memory) ::shm_unlink(shm_file_of(address_).c_str());
  }

  // These three return false if the provider has no room, or is still connecting.

  bool send(ConstBytes bytes, const Mr& mr, Operation& operation) const {
    return accepted(::fi_send(endpoint_, bytes.data(), bytes.size(), mr.descriptor(), peer_, &operation),
                    "cannot send");
  }

  bool receive(Bytes bytes, const Mr& mr, Operation& operation) const {
    return accepted(
        ::fi_recv(endpoint_, bytes.data(), bytes.size(), mr.descriptor(), FI_ADDR_UNSPEC, &operation),
        "cannot post a receive");
  }

  bool read(Bytes to, void* descriptor, const RemoteRange& from, Operation& operation) {
    const bool posted = accepted(
        ::fi_read(endpoint_, to.data(), to.size(), descriptor, peer_, from.address, from.key, &operation),
        "cannot read");
    if (posted) ++reads_in_flight_;
    return posted;
  }

  /// Lets the provider work, and passes some completions to `take`. Returns whether there were any.
  template <class Take>
  bool poll(Take take) {
    std::array<fi_cq_msg_entry, 32> entries;
    const ssize_t count = ::fi_cq_read(cq_, entries.data(), entries.size());
    if (count == -FI_EAGAIN) return eq_ != nullptr && poll_events(take);
    if (count == -FI_EAVAIL) {
      fi_cq_err_entry failed{};
      if (!accepted(::fi_cq_readerr(cq_, &failed, 0), "cannot read an error")) return false;
      take(retire(failed.op_context, 0, failed.err != 0 ? failed.err : FI_EIO));
      return true;
    }
    domain_.library().check(count, "cannot read the completion queue");
    for (const fi_cq_msg_entry& entry : std::span{entries}.first(static_cast<std::size_t>(count)))
      take(retire(entry.op_context, entry.len, 0));
    return count != 0;
  }

 private:
  /// They close in the reverse of this order.
  struct Objects {
    std::shared_ptr<Domain> domain;
    Handle<fid_av> av;
    Handle<fid_cq> cq;
    Handle<fid_eq> eq;
    Handle<fid_ep> endpoint;
  };

  bool accepted(ssize_t status, const char* doing) const {
    if (status == -FI_EAGAIN) return false;
    domain_.library().check(status, doing);
    return true;
  }

  Completion retire(void* context, std::size_t length, int error) noexcept {
    const auto* const operation = static_cast<const Operation*>(context);
    if (operation != nullptr && operation->kind == Operation::Kind::read) --reads_in_flight_;
    return {operation, length, error};
  }

  /// An error of the provider's own is passed on as a completion with no operation.
  template <class Take>
  bool poll_events(Take take) {
    fi_eq_err_entry failed{};
    if (::fi_eq_readerr(eq_, &failed, 0) <= 0) return false;
    // The provider gives the number with either sign.
    take(Completion{nullptr, 0, failed.err != 0 ? std::abs(failed.err) : FI_EIO});
    return true;
  }

  [[nodiscard]] bool is_efa_fabric() const noexcept {
    const fi_fabric_attr& fabric = *domain_.info()->fabric_attr;
    return std::strcmp(fabric.prov_name, "efa") == 0 && std::strcmp(fabric.name, "efa-direct") != 0;
  }

  [[nodiscard]] bool has_faulty_close() const noexcept {
    return domain_.library().release() < FI_VERSION(1, 18) &&
           std::strcmp(domain_.info()->fabric_attr->prov_name, "tcp;ofi_rxm") == 0;
  }

  void fail_reads(const TcpSockets& sockets) noexcept {
    sockets.shut_down();
    // The provider reads what the socket holds, and then finds its end. That needs nothing of the peer.
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds{1};
    try {
      // A poll follows each look at the clock, in case this thread has been kept from running.
      for (bool may_go_on = true; reads_in_flight_ != 0 && may_go_on;) {
        const bool in_time = std::chrono::steady_clock::now() < deadline;
        may_go_on = poll([](const Completion&) {}) || in_time;
      }
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): nothing more can be done
    }
  }

  void open_queues() {
    const Library& library = domain_.library();
    fi_av_attr av_attributes{};
    av_attributes.type = FI_AV_TABLE;
    av_attributes.count = 1;
    fid_av* av = nullptr;
    library.check(::fi_av_open(domain_.get(), &av_attributes, &av, nullptr), "cannot open an address vector");
    objects_->av.reset(av);

    fi_cq_attr cq_attributes{};
    cq_attributes.size = max_operations;
    cq_attributes.format = FI_CQ_FORMAT_MSG;
    // Neither `shm` nor most releases of `efa` have a wait object, and on `tcp` one slows every packet.
    cq_attributes.wait_obj = FI_WAIT_NONE;
    library.check(::fi_cq_open(domain_.get(), &cq_attributes, &cq_, nullptr),
                  "cannot open a completion queue");
    objects_->cq.reset(cq_);
  }

  void open_endpoint() {
    const Library& library = domain_.library();
    library.check(::fi_endpoint(domain_.get(), domain_.info(), &endpoint_, nullptr),
                  "cannot open an endpoint");
    objects_->endpoint.reset(endpoint_);
    if (domain_.medium() == Medium::shared_memory) {
      std::string name = make_shm_address();
      library.check(::fi_setname(&endpoint_->fid, name.data(), name.size()), "cannot name an endpoint");
    }
    library.check(::fi_ep_bind(endpoint_, &objects_->av->fid, 0), "cannot bind an address vector");
    library.check(::fi_ep_bind(endpoint_, &cq_->fid, FI_TRANSMIT | FI_RECV),
                  "cannot bind a completion queue");
    if (is_efa_fabric()) bind_event_queue();
    set_options();
    library.check(::fi_enable(endpoint_), "cannot enable an endpoint");

    std::array<char, 256> address{};
    std::size_t size = address.size();
    library.check(::fi_getname(&endpoint_->fid, address.data(), &size), "cannot get an endpoint's address");
    address_.assign(address.data(), size);
  }

  /// The `efa` fabric sends packets of its own, which fail when the peer has gone. It aborts the process
  /// unless it can report that here.
  void bind_event_queue() {
    const Library& library = domain_.library();
    fi_eq_attr attributes{};
    attributes.wait_obj = FI_WAIT_NONE;
    library.check(::fi_eq_open(domain_.fabric(), &attributes, &eq_, nullptr), "cannot open an event queue");
    objects_->eq.reset(eq_);
    library.check(::fi_ep_bind(endpoint_, &eq_->fid, 0), "cannot bind an event queue");
  }

  bool turn_off(int option) const noexcept {
    const bool value = false;
    return ::fi_setopt(&endpoint_->fid, FI_OPT_ENDPOINT, option, &value, sizeof value) == 0;
  }

  void set_options() {
    const fi_info& info = *domain_.info();
    may_be_bypassed_ = domain_.medium() == Medium::shared_memory;
    if (domain_.medium() != Medium::nic) {
      why_no_gpu_ = "the provider is a CPU path, which moves only host memory";
    } else if ((info.caps & FI_HMEM) == 0) {
      why_no_gpu_ = "the provider lacks FI_HMEM; libfabric must be built with CUDA";
    }
#if HEADRACE_FABRIC_SINCE(1, 18)
    // A provider that copies by CUDA calls could wait for a kernel that waits for this node.
    if (why_no_gpu_ == nullptr && domain_.library().api() >= FI_VERSION(1, 18) &&
        !turn_off(FI_OPT_CUDA_API_PERMITTED)) {
      why_no_gpu_ = "the NIC has no peer-to-peer access to the GPU";
    }
#endif
    if (is_efa_fabric()) set_efa_options();
  }

  /// The `efa` fabric emulates what its device lacks, and passes local peers to the `shm` provider.
  void set_efa_options() noexcept {
    may_be_bypassed_ = true;
    why_reads_copy_ = "libfabric before 1.18 copies them unless FI_EFA_USE_DEVICE_RDMA=1, and does not tell";
#if HEADRACE_FABRIC_SINCE(1, 18)
    bool emulated = false;
    std::size_t size = sizeof emulated;
    if (::fi_getopt(&endpoint_->fid, FI_OPT_ENDPOINT, FI_OPT_EFA_EMULATED_READ, &emulated, &size) == 0)
      why_reads_copy_ =
          emulated ? "the device does not read, so the provider copies through packets" : nullptr;
#endif
#if HEADRACE_FABRIC_SINCE(1, 20)
    may_be_bypassed_ = !turn_off(FI_OPT_SHARED_MEMORY_PERMITTED);
#endif
  }

  std::shared_ptr<Objects> objects_;
  Domain& domain_;
  const Secret rail_;
  fid_ep* endpoint_ = nullptr;
  fid_cq* cq_ = nullptr;
  /// Only the `efa` fabric has one.
  fid_eq* eq_ = nullptr;
  fi_addr_t peer_ = FI_ADDR_NOTAVAIL;
  std::string address_;
  std::string peers_address_;
  std::size_t reads_in_flight_ = 0;
  const char* why_no_gpu_ = nullptr;
  const char* why_reads_copy_ = nullptr;
  bool may_be_bypassed_ = false;
};

}  // namespace headrace::detail::fabric
