// The shim's endpoints, with their address vectors and completion queues. Each of those serves one endpoint.
#include <netinet/in.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <random>
#include <utility>
#include <vector>

#include "fabric/shim/shim.hpp"
#include "headrace/transport/fabric/tcp_sockets.hpp"

namespace shim {
namespace {

// This is as long as an address of EFA's, and no socket's address.
struct Address {
  std::array<char, 8> mark{'e', 'f', 'a'};
  sockaddr_in socket{};
  std::uint64_t serial = 0;
};

constexpr char scribble = 0x5c;

struct Posted {
  enum class Kind : std::uint8_t { send, receive, read };

  Kind kind = Kind::send;
  void* context = nullptr;
  Registration* registration = nullptr;
  std::byte* data = nullptr;
  std::size_t size = 0;
  std::uint64_t offset = 0;
  std::uint64_t key = 0;
  std::uint64_t order = 0;
  int error = 0;
};

struct AddressVector : fid_av {
  Domain* domain = nullptr;
  fid_av* real = nullptr;
  fi_addr_t real_peer = FI_ADDR_NOTAVAIL;
  std::uint64_t peer = 0;
  sockaddr_storage peers_socket{};
};

struct Endpoint;

struct CompletionQueue : fid_cq {
  Domain* domain = nullptr;
  fid_cq* real = nullptr;
  Endpoint* endpoint = nullptr;
  std::size_t size = 0;
};

struct EventQueue : fid_eq {
  Endpoint* endpoint = nullptr;
};

// The lists are reserved, since tests count allocations.
struct Endpoint : fid_ep {
  Domain* domain = nullptr;
  fid_ep* real = nullptr;
  AddressVector* av = nullptr;
  CompletionQueue* cq = nullptr;
  EventQueue* eq = nullptr;
  std::uint64_t serial = 0;
  std::vector<Posted> slots;
  std::vector<Posted*> free;
  std::vector<Posted*> unstarted;
  std::vector<Posted*> finished;
  std::uint64_t posts = 0;
  std::uint64_t last_receive = 0;
  std::minstd_rand random{std::random_device{}()};
};

// The handle of the only peer. It is not zero, so a caller must have taken it from the insertion.
constexpr fi_addr_t peer_handle = 7;

std::map<std::uint64_t, Endpoint*>& endpoints() {
  static std::map<std::uint64_t, Endpoint*> of_this_process;
  return of_this_process;
}

template <class Object>
int close_child(fid* handle) {
  const std::lock_guard lock{mutex()};
  auto& object = own<Object>(handle);
  demand(::fi_close(&object.real->fid) == 0,
         "an endpoint must close before its queue and its address vector");
  --object.domain->children;
  delete &object;
  return 0;
}

int insert_address(fid_av* handle, const void* bytes, std::size_t count, fi_addr_t* result,
                   std::uint64_t /*flags*/, void* /*context*/) {
  const std::lock_guard lock{mutex()};
  auto& av = own<AddressVector>(handle);
  Address address;
  std::memcpy(static_cast<void*>(&address), bytes, sizeof address);
  demand(count == 1 && av.peer == 0 && address.mark == Address{}.mark, "one whole address is inserted");
  av.peer = address.serial;
  std::memcpy(&av.peers_socket, &address.socket, sizeof address.socket);
  *result = peer_handle;
  return ::fi_av_insert(av.real, &address.socket, 1, &av.real_peer, 0, nullptr);
}

// Returns false if the real provider has no room.
bool start(Endpoint& endpoint, Posted& posted) {
  const fi_addr_t peer = endpoint.av->real_peer;
  ssize_t status = 0;
  switch (posted.kind) {
    case Posted::Kind::send:
      status = ::fi_send(endpoint.real, posted.data, posted.size, nullptr, peer, &posted);
      break;
    case Posted::Kind::receive:
      status = ::fi_recv(endpoint.real, posted.data, posted.size, nullptr, FI_ADDR_UNSPEC, &posted);
      break;
    case Posted::Kind::read:
      status = ::fi_read(endpoint.real, posted.data, posted.size, nullptr, peer, posted.offset, posted.key,
                         &posted);
      break;
  }
  if (status == -FI_EAGAIN) return false;
  posted.error = static_cast<int>(-status);
  if (status != 0) endpoint.finished.push_back(&posted);
  return true;
}

void start_shuffled(Endpoint& endpoint) {
  std::shuffle(endpoint.unstarted.begin(), endpoint.unstarted.end(), endpoint.random);
  std::erase_if(endpoint.unstarted, [&](Posted* posted) { return start(endpoint, *posted); });
}

// Checks an operation's memory and context, and records it. Gives null if the queue pretends to be full.
Posted* accept(Endpoint& endpoint, Posted::Kind kind, const void* data, std::size_t size, void* descriptor,
               std::uint64_t access, void* context) {
  demand(descriptor != nullptr, "FI_MR_LOCAL: every buffer needs a descriptor");
  auto& registration = *static_cast<Registration*>(descriptor);
  const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(data) - registration.start;
  demand(registration.domain == endpoint.domain && offset <= registration.size &&
             size <= registration.size - offset,
         "a descriptor must cover its buffer, in the endpoint's domain");
  demand((registration.access & access) != 0, "a registration must allow its use");
  demand(context != nullptr, "FI_CONTEXT2: every operation needs a context");
  demand(std::ranges::count(endpoint.slots, context, &Posted::context) == 0,
         "FI_CONTEXT2: a context serves one operation at a time");
  demand(!endpoint.free.empty(), "a completion queue must have room for all that is posted");
  if (control().crowded && endpoint.random() % 2 == 0) return nullptr;
  Posted* const posted = endpoint.free.back();
  endpoint.free.pop_back();
  ++endpoint.posts;
  *posted = {kind, context, &registration, registration.alias + offset, size, 0, 0, endpoint.posts, 0};
  std::memset(context, scribble, sizeof(fi_context2));
  ++registration.users;
  return posted;
}

// A NIC sends without being polled, so a send starts at once. Its arrival is what gets reordered.
ssize_t post_send(fid_ep* handle, const void* data, std::size_t size, void* descriptor, fi_addr_t to,
                  void* context) {
  const std::lock_guard lock{mutex()};
  auto& endpoint = own<Endpoint>(handle);
  demand(to == peer_handle, "an address must be inserted before it is used");
  demand(!endpoint.domain->direct || size <= largest_message, "efa-direct sends no more than the MTU");
  Posted* const posted = accept(endpoint, Posted::Kind::send, data, size, descriptor, FI_SEND, context);
  if (posted == nullptr) return -FI_EAGAIN;
  if (control().tamper != nullptr) control().tamper(posted->data, size);
  const int device = endpoint.domain->device;
  if (device == control().broken_device) posted->error = FI_EHOSTUNREACH;
  if (device == control().broken_device || device == control().mute_device) {
    endpoint.finished.push_back(posted);
  } else if (!start(endpoint, *posted)) {
    endpoint.unstarted.push_back(posted);
  }
  return 0;
}

ssize_t post_receive(fid_ep* handle, void* data, std::size_t size, void* descriptor, fi_addr_t /*from*/,
                     void* context) {
  const std::lock_guard lock{mutex()};
  auto& endpoint = own<Endpoint>(handle);
  Posted* const posted = accept(endpoint, Posted::Kind::receive, data, size, descriptor, FI_RECV, context);
  if (posted == nullptr) return -FI_EAGAIN;
  endpoint.unstarted.push_back(posted);
  return 0;
}

ssize_t post_read(fid_ep* handle, void* data, std::size_t size, void* descriptor, fi_addr_t from,
                  std::uint64_t address, std::uint64_t key, void* context) {
  const std::lock_guard lock{mutex()};
  auto& endpoint = own<Endpoint>(handle);
  demand(from == peer_handle, "an address must be inserted before it is used");
  demand(size <= control().largest_read, "a read must keep to max_msg_size");
  const auto target = endpoints().find(endpoint.av->peer);
  demand(target == endpoints().end() || target->second->av->peer == endpoint.serial,
         "the target of a read must have inserted the reader's address");
  Posted* const posted = accept(endpoint, Posted::Kind::read, data, size, descriptor, FI_READ, context);
  if (posted == nullptr) return -FI_EAGAIN;
  posted->offset = offset_of(address, key);
  posted->key = key;
  endpoint.unstarted.push_back(posted);
  return 0;
}

void collect(Endpoint& endpoint) {
  // The real provider gives few at a time, and there must be several to shuffle.
  for (int turn = 0; turn < 8; ++turn) {
    fi_cq_msg_entry entry{};
    fi_cq_err_entry failed{};
    const ssize_t status = ::fi_cq_read(endpoint.cq->real, &entry, 1);
    if (status == -FI_EAVAIL) {
      if (::fi_cq_readerr(endpoint.cq->real, &failed, 0) != 1) return;
      entry.op_context = failed.op_context;
    } else if (status != 1) {
      return;
    }
    auto* const posted = static_cast<Posted*>(entry.op_context);
    if (posted == nullptr) continue;
    posted->error = failed.err;
    posted->size = entry.len;
    ++endpoint.posts;
    posted->order = endpoint.posts;
    endpoint.finished.push_back(posted);
  }
}

// Takes the last of those that have finished.
Posted report(Endpoint& endpoint) {
  Posted& slot = *endpoint.finished.back();
  endpoint.finished.pop_back();
  const auto* const scratch = static_cast<const char*>(slot.context);
  demand(std::count(scratch, scratch + sizeof(fi_context2), scribble) == sizeof(fi_context2),
         "FI_CONTEXT2: a context is the provider's until its completion");
  if (slot.kind == Posted::Kind::receive) {
    if (slot.order < endpoint.last_receive) ++control().reordered_completions;
    endpoint.last_receive = slot.order;
  }
  --slot.registration->users;
  endpoint.free.push_back(&slot);
  return std::exchange(slot, {});
}

ssize_t read_completions(fid_cq* handle, void* entries, std::size_t room) {
  const std::lock_guard lock{mutex()};
  Endpoint& endpoint = *own<CompletionQueue>(handle).endpoint;
  start_shuffled(endpoint);
  collect(endpoint);
  std::vector<Posted*>& finished = endpoint.finished;
  if (finished.empty()) return -FI_EAGAIN;
  std::shuffle(finished.begin(), finished.end(), endpoint.random);
  if (finished.back()->error != 0) return -FI_EAVAIL;
  // Some are held back, so that later ones overtake them.
  const std::size_t wanted = std::min(room, 1 + endpoint.random() % finished.size());
  std::size_t count = 0;
  for (; count < wanted && finished.back()->error == 0; ++count) {
    const Posted posted = report(endpoint);
    static_cast<fi_cq_msg_entry*>(entries)[count] = {posted.context, 0, posted.size};
  }
  return static_cast<ssize_t>(count);
}

ssize_t read_error(fid_cq* handle, fi_cq_err_entry* entry, std::uint64_t /*flags*/) {
  const std::lock_guard lock{mutex()};
  const Posted posted = report(*own<CompletionQueue>(handle).endpoint);
  entry->op_context = posted.context;
  entry->err = posted.error;
  return 1;
}

ssize_t read_event_error(fid_eq* handle, fi_eq_err_entry* entry, std::uint64_t /*flags*/) {
  const std::lock_guard lock{mutex()};
  if (own<EventQueue>(handle).endpoint->domain->device != control().faulty_device) return -FI_EAGAIN;
  control().faulty_device = -1;
  entry->err = -FI_EINVAL;
  return sizeof *entry;
}

int close_eq(fid* handle) {
  demand(own<EventQueue>(handle).endpoint == nullptr, "an endpoint must close before its event queue");
  delete &own<EventQueue>(handle);
  return 0;
}

// The real provider has the faults that `TcpSockets` describes.
int close_endpoint(fid* handle) {
  using headrace::detail::SocketAddress;
  std::unique_lock lock{mutex()};
  auto& endpoint = own<Endpoint>(handle);
  sockaddr_storage own_socket{};
  std::size_t size = sizeof own_socket;
  ::fi_getname(&endpoint.real->fid, &own_socket, &size);
  const headrace::detail::fabric::TcpSockets sockets{
      SocketAddress{reinterpret_cast<sockaddr*>(&own_socket)},
      SocketAddress{reinterpret_cast<sockaddr*>(&endpoint.av->peers_socket)}};
  const auto is_started_read = [&](const Posted& posted) {
    return posted.kind == Posted::Kind::read && std::ranges::count(endpoint.unstarted, &posted) == 0 &&
           std::ranges::count(endpoint.finished, &posted) == 0;
  };
  if (std::ranges::any_of(endpoint.slots, is_started_read)) sockets.shut_down();
  for (int turn = 0; turn < 10000 && std::ranges::any_of(endpoint.slots, is_started_read); ++turn)
    collect(endpoint);

  endpoints().erase(endpoint.serial);
  if (endpoint.eq != nullptr) endpoint.eq->endpoint = nullptr;
  for (const Posted& posted : endpoint.slots) {
    if (posted.registration != nullptr) --posted.registration->users;
  }
  lock.unlock();
  return close_child<Endpoint>(handle);
}

int bind_to_endpoint(fid* handle, fid* bound, std::uint64_t flags) {
  const std::lock_guard lock{mutex()};
  auto& endpoint = own<Endpoint>(handle);
  if (bound->fclass == FI_CLASS_AV) {
    endpoint.av = &own<AddressVector>(bound);
    return ::fi_ep_bind(endpoint.real, &endpoint.av->real->fid, flags);
  }
  if (bound->fclass == FI_CLASS_EQ) {
    endpoint.eq = &own<EventQueue>(bound);
    endpoint.eq->endpoint = &endpoint;
    return 0;
  }
  endpoint.cq = &own<CompletionQueue>(bound);
  endpoint.cq->endpoint = &endpoint;
  endpoint.slots.resize(endpoint.cq->size);
  endpoint.unstarted.reserve(endpoint.cq->size);
  endpoint.finished.reserve(endpoint.cq->size);
  for (Posted& slot : endpoint.slots) endpoint.free.push_back(&slot);
  return ::fi_ep_bind(endpoint.real, &endpoint.cq->real->fid, flags);
}

int control_endpoint(fid* handle, int command, void* /*argument*/) {
  const std::lock_guard lock{mutex()};
  const auto& endpoint = own<Endpoint>(handle);
  demand(endpoint.domain->direct || endpoint.eq != nullptr,
         "the efa fabric aborts at an error of its own, unless it has an event queue");
  return command == FI_ENABLE ? ::fi_enable(endpoint.real) : -FI_ENOSYS;
}

int get_name(fid* handle, void* result, std::size_t* size) {
  const std::lock_guard lock{mutex()};
  const auto& endpoint = own<Endpoint>(handle);
  Address address;
  address.serial = endpoint.serial;
  std::size_t socket_size = sizeof address.socket;
  const int status = ::fi_getname(&endpoint.real->fid, &address.socket, &socket_size);
  demand(*size >= sizeof address, "an address needs room");
  std::memcpy(result, &address, sizeof address);
  *size = sizeof address;
  return status;
}

// Every option that the transport sets or gets is a flag that is off.
int set_option(fid* /*handle*/, int /*level*/, int /*name*/, const void* /*value*/, std::size_t size) {
  return size == sizeof(bool) ? 0 : -FI_EINVAL;
}

int get_option(fid* /*handle*/, int /*level*/, int /*name*/, void* value, std::size_t* size) {
  std::memset(value, 0, *size);
  return 0;
}

// A call that is left null here is one that EFA lacks or that the transport has no need of.
struct Calls {
  Calls() {
    av_base.close = &close_child<AddressVector>;
    av.insert = &insert_address;
    cq_base.close = &close_child<CompletionQueue>;
    cq.read = &read_completions;
    cq.readerr = &read_error;
    eq_base.close = &close_eq;
    eq.readerr = &read_event_error;
    endpoint_base.close = &close_endpoint;
    endpoint_base.bind = &bind_to_endpoint;
    endpoint_base.control = &control_endpoint;
    options.setopt = &set_option;
    options.getopt = &get_option;
    names.getname = &get_name;
    messages.send = &post_send;
    messages.recv = &post_receive;
    rma.read = &post_read;
  }

  fi_ops av_base{};
  fi_ops_av av{};
  fi_ops cq_base{};
  fi_ops_cq cq{};
  fi_ops eq_base{};
  fi_ops_eq eq{};
  fi_ops endpoint_base{};
  fi_ops_ep options{};
  fi_ops_cm names{};
  fi_ops_msg messages{};
  fi_ops_rma rma{};
};

Calls& calls() {
  static Calls only;
  return only;
}

template <class Object>
Object* make_child(fid_domain* domain, std::size_t kind, fi_ops& base) {
  auto* const made = new Object{};
  made->fid = {kind, nullptr, &base};
  made->domain = &own<Domain>(domain);
  ++made->domain->children;
  return made;
}

}  // namespace

int open_av(fid_domain* domain, fi_av_attr* attributes, fid_av** av, void* /*context*/) {
  const std::lock_guard lock{mutex()};
  auto* const made = make_child<AddressVector>(domain, FI_CLASS_AV, calls().av_base);
  made->ops = &calls().av;
  *av = made;
  return ::fi_av_open(made->domain->real, attributes, &made->real, nullptr);
}

int open_cq(fid_domain* domain, fi_cq_attr* attributes, fid_cq** cq, void* /*context*/) {
  if (attributes->wait_obj != FI_WAIT_NONE) return -FI_ENOSYS;
  const std::lock_guard lock{mutex()};
  auto* const made = make_child<CompletionQueue>(domain, FI_CLASS_CQ, calls().cq_base);
  made->ops = &calls().cq;
  made->size = attributes->size;
  *cq = made;
  return ::fi_cq_open(made->domain->real, attributes, &made->real, nullptr);
}

int open_eq(fid_fabric* /*fabric*/, fi_eq_attr* /*attributes*/, fid_eq** eq, void* /*context*/) {
  auto* const made = new EventQueue{};
  made->fid = {FI_CLASS_EQ, nullptr, &calls().eq_base};
  made->ops = &calls().eq;
  *eq = made;
  return 0;
}

int open_endpoint(fid_domain* domain, fi_info* /*info*/, fid_ep** endpoint, void* /*context*/) {
  const std::lock_guard lock{mutex()};
  auto* const made = make_child<Endpoint>(domain, FI_CLASS_EP, calls().endpoint_base);
  made->ops = &calls().options;
  made->cm = &calls().names;
  made->msg = &calls().messages;
  made->rma = &calls().rma;
  std::random_device entropy;
  made->serial = std::uint64_t{entropy()} << 32U | entropy() | 1U;
  endpoints()[made->serial] = made;
  *endpoint = made;
  return ::fi_endpoint(made->domain->real, made->domain->real_info, &made->real, nullptr);
}

}  // namespace shim
