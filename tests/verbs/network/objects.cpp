// The network's commands, which make, change and destroy its objects.
#include <sys/socket.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <stdexcept>

#include "verbs/network/network.hpp"

namespace soft_verbs {
namespace {

struct Transition {
  ibv_qp_state from;
  ibv_qp_state to;
  unsigned required;
  unsigned optional;
};

constexpr unsigned of_init = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
constexpr unsigned optional_in_rts = IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER;

// From ibv_modify_qp(3), for reliable connections.
constexpr std::array<Transition, 5> transitions{{
    {IBV_QPS_RESET, IBV_QPS_INIT, of_init, 0},
    {IBV_QPS_INIT, IBV_QPS_INIT, 0, of_init},
    {IBV_QPS_INIT, IBV_QPS_RTR,
     IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
         IBV_QP_MIN_RNR_TIMER,
     IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX},
    {IBV_QPS_RTR, IBV_QPS_RTS,
     IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
     optional_in_rts},
    {IBV_QPS_RTS, IBV_QPS_RTS, 0, optional_in_rts},
}};

bool is_allowed(ibv_qp_state from, ibv_qp_state to, unsigned mask) {
  const unsigned given = mask & ~unsigned{IBV_QP_STATE};
  if (to == IBV_QPS_ERR) return given == 0;
  return std::ranges::any_of(transitions, [&](const Transition& transition) {
    return transition.from == from && transition.to == to &&
           (given & ~transition.optional) == transition.required;
  });
}

ibv_qp_attr changed(ibv_qp_attr attributes, const ibv_qp_attr& wanted, unsigned mask) {
  const auto take = [&](unsigned bit, auto member) {
    if ((mask & bit) != 0) attributes.*member = wanted.*member;
  };
  take(IBV_QP_STATE, &ibv_qp_attr::qp_state);
  take(IBV_QP_ACCESS_FLAGS, &ibv_qp_attr::qp_access_flags);
  take(IBV_QP_PKEY_INDEX, &ibv_qp_attr::pkey_index);
  take(IBV_QP_PORT, &ibv_qp_attr::port_num);
  take(IBV_QP_AV, &ibv_qp_attr::ah_attr);
  take(IBV_QP_PATH_MTU, &ibv_qp_attr::path_mtu);
  take(IBV_QP_DEST_QPN, &ibv_qp_attr::dest_qp_num);
  take(IBV_QP_RQ_PSN, &ibv_qp_attr::rq_psn);
  take(IBV_QP_SQ_PSN, &ibv_qp_attr::sq_psn);
  take(IBV_QP_MAX_DEST_RD_ATOMIC, &ibv_qp_attr::max_dest_rd_atomic);
  take(IBV_QP_MAX_QP_RD_ATOMIC, &ibv_qp_attr::max_rd_atomic);
  take(IBV_QP_MIN_RNR_TIMER, &ibv_qp_attr::min_rnr_timer);
  take(IBV_QP_TIMEOUT, &ibv_qp_attr::timeout);
  take(IBV_QP_RETRY_CNT, &ibv_qp_attr::retry_cnt);
  take(IBV_QP_RNR_RETRY, &ibv_qp_attr::rnr_retry);
  return attributes;
}

// Gives null if the NIC can work with the attributes.
const char* fault_in(const ibv_qp_attr& attributes, const Nic& nic) {
  if (attributes.port_num != 1 || attributes.pkey_index != 0) return "there is one port, and one partition";
  if (attributes.qp_state == IBV_QPS_INIT) return nullptr;
  const ibv_ah_attr& address = attributes.ah_attr;
  if (address.port_num != 1) return "the address names another port";
  if (nic.roce() && address.is_global == 0) return "RoCE needs a global route";
  if (address.is_global != 0 && address.grh.sgid_index >= nic.gid_count()) return "the source GID is empty";
  if (attributes.path_mtu < IBV_MTU_256 || attributes.path_mtu > IBV_MTU_4096) return "the MTU is not valid";
  if (std::max(attributes.max_rd_atomic, attributes.max_dest_rd_atomic) > nic.profile.reads_in_flight)
    return "the read depth is more than the NIC's";
  if (std::max(attributes.timeout, attributes.min_rnr_timer) > 31 ||
      std::max(attributes.retry_cnt, attributes.rnr_retry) > 7) {
    return "a timer or a count of retries is out of range";
  }
  return nullptr;
}

// Makes FOLDER/NAME, whose `device` is a link to the PCI function, as in /sys/class/infiniband.
std::filesystem::path make_sysfs_folder(const std::filesystem::path& folder, const Nic& nic) {
  const std::filesystem::path function = folder / nic.pci.data();
  std::filesystem::path own = function / "infiniband" / nic.name.data();
  std::filesystem::create_directories(own);
  std::filesystem::create_directory_symlink(function, own / "device");
  std::ofstream{function / "numa_node"} << "-1\n";
  std::ofstream{function / "uevent"} << "PCI_SLOT_NAME=" << nic.pci.data() << '\n';
  return own;
}

template <class Slot>
std::size_t bytes_in(const Ring<Slot>& ring) {
  return std::bit_ceil(sizeof ring + (ring.mask + 1) * ring.stride);
}

}  // namespace

Network::Network(SharedMemory& memory, const std::string& description, std::string folder)
    : memory_{memory}, folder_{std::move(folder)} {
  add_nics(description);
  memory_.first_nic_count = memory_.nic_count;
  instant_ = memory_.nics[0].profile.instant;
}

Handle Network::connect(int socket, pid_t process) {
  if (process == dead_process_) dead_process_ = 0;
  const Handle handle = new_handle();
  connections_[handle] = {.socket = socket, .process = process};
  return handle;
}

void Network::disconnect(Handle connection) {
  const Connection gone = connections_.extract(connection).mapped();
  if (gone.nic == nullptr) return;
  std::vector<Handle> owned;
  for (const auto& [handle, qp] : queue_pairs_) {
    if (qp.owner == connection) owned.push_back(handle);
  }
  for (const Handle handle : owned) destroy_queue_pair(handle);
  std::erase_if(completion_queues_, [&](const auto& cq) {
    if (cq.second.owner == connection) free_ring(cq.second.ring);
    return cq.second.owner == connection;
  });
  std::erase_if(keys_, [&](const auto& key) { return key.second.owner == connection; });
  std::erase_if(domains_, [&](const auto& domain) { return domain.second == connection; });
}

Reply Network::execute(Handle connection, const Command& command) {
  try {
    return std::visit([&](const auto& alternative) { return apply(connection, alternative); }, command);
  } catch (const std::bad_alloc&) {
    return {.error = ENOMEM};
  } catch (const std::exception& error) {
    return {.error = EINVAL, .text = to_text<sizeof Reply::text>(error.what())};
  }
}

Reply Network::apply(Handle from, const command::OpenDevice& open) {
  Connection& connection = connections_.at(from);
  connection.nic = &memory_.nics.at(open.nic);
  connection.events = open.events;
  return {};
}

Reply Network::apply(Handle from, const command::AllocateDomain& /*allocate*/) {
  const Handle handle = new_handle();
  domains_[handle] = from;
  return {.value = handle};
}

Reply Network::apply(Handle from, const command::Register& region) {
  const Handle handle = new_handle();
  const auto value = static_cast<std::uint32_t>(handle << 8U | (random_() & 0xffU));
  keys_[handle] = {.owner = from,
                   .domain = region.domain,
                   .value = value,
                   .address = region.address,
                   .iova = region.iova,
                   .size = region.size,
                   .access = region.access};
  return {.value = value};
}

Reply Network::apply(Handle from, const command::AllocateWindow& window) {
  const Handle handle = new_handle();
  keys_[handle] = {
      .owner = from, .domain = window.domain, .kind = Key::Kind::free_window, .value = handle << 8U};
  return {.value = handle << 8U};
}

Reply Network::apply(Handle from, const command::CreateCq& create) {
  auto* const ring = allocate_ring<Completion>(create.entries, 0);
  const Handle handle = new_handle();
  completion_queues_[handle] = {.handle = handle, .owner = from, .channel = create.channel, .ring = ring};
  return {.value = handle, .rings = {offset_of(ring), 0}};
}

Reply Network::apply(Handle from, const command::CreateQp& create) {
  const ibv_qp_cap& capacity = create.capacity;
  const Connection& connection = connections_.at(from);
  const std::size_t send_bytes =
      std::max<std::size_t>(capacity.max_send_sge * sizeof(ibv_sge), capacity.max_inline_data);
  const QueuePair qp{
      .handle = new_handle(),
      .owner = from,
      .domain = create.domain,
      .nic = connection.nic,
      .process = connection.process,
      .in_program = create.queue_pair,
      .send_cq = &completion_queues_.at(create.send_cq),
      .receive_cq = &completion_queues_.at(create.receive_cq),
      .sends = allocate_ring<WorkRequest>(capacity.max_send_wr, send_bytes),
      .receives = allocate_ring<WorkRequest>(capacity.max_recv_wr, capacity.max_recv_sge * sizeof(ibv_sge))};
  queue_pairs_[qp.handle] = qp;
  return {.value = qp.handle, .rings = {offset_of(qp.sends), offset_of(qp.receives)}};
}

Reply Network::apply(Handle /*from*/, const command::ModifyQp& modify) {
  QueuePair& qp = queue_pairs_.at(modify.queue_pair);
  const ibv_qp_attr wanted = changed(qp.attributes, modify.attributes, modify.mask);
  if (wanted.qp_state == IBV_QPS_RESET) return {.error = EOPNOTSUPP};
  if (!is_allowed(qp.attributes.qp_state, wanted.qp_state, modify.mask)) {
    // A peer can stop a queue pair at any time, so that is no mistake of the program's.
    if (qp.attributes.qp_state == IBV_QPS_ERR) return {.error = EINVAL};
    return refuse(EINVAL, "ibv_modify_qp: the mask does not suit the change of state");
  }
  if (wanted.qp_state == IBV_QPS_ERR) {
    enter_error(qp);
    return {};
  }
  if (const char* const fault = fault_in(wanted, *qp.nic))
    return refuse(EINVAL, std::string{"ibv_modify_qp: "} + fault);
  qp.attributes = wanted;
  return {};
}

Reply Network::apply(Handle /*from*/, const command::Destroy& destroy) {
  const Handle handle = destroy.object;
  if (const auto key = keys_.find(handle); key != keys_.end()) {
    if (key->second.windows != 0) return refuse(EBUSY, "ibv_dereg_mr: a window is bound to the region");
    land_writes([](const LateWrite&) { return true; });
    if (key->second.kind == Key::Kind::bound_window) unbind(key->second);
    keys_.erase(key);
  } else if (queue_pairs_.contains(handle)) {
    destroy_queue_pair(handle);
  } else if (const auto cq = completion_queues_.find(handle); cq != completion_queues_.end()) {
    const auto uses_it = [&](const auto& qp) {
      return qp.second.send_cq == &cq->second || qp.second.receive_cq == &cq->second;
    };
    if (std::ranges::any_of(queue_pairs_, uses_it))
      return refuse(EBUSY, "ibv_destroy_cq: a queue pair uses it");
    free_ring(cq->second.ring);
    completion_queues_.erase(cq);
  } else {
    const auto is_inside = [&](const auto& object) { return object.second.domain == handle; };
    if (std::ranges::any_of(keys_, is_inside) || std::ranges::any_of(queue_pairs_, is_inside))
      return refuse(EBUSY, "ibv_dealloc_pd: it still has a region, a window or a queue pair");
    domains_.erase(handle);
  }
  return {};
}

Reply Network::apply(Handle /*from*/, const command::Doorbell& doorbell) {
  ring(doorbell.queue_pair);
  return {};
}

Reply Network::apply(Handle /*from*/, const command::AddNics& add) {
  const std::uint32_t first = memory_.nic_count;
  add_nics(add.description.data());
  return {.value = first};
}

Reply Network::apply(Handle /*from*/, const command::SetLink& change) {
  Nic& nic = memory_.nics.at(change.nic);
  const bool was_down = std::exchange(nic.link, change.link) == Link::down;
  if (change.link != Link::fatal && was_down == (change.link == Link::down)) return {};
  const ibv_event_type type = change.link == Link::fatal ? IBV_EVENT_DEVICE_FATAL
                              : was_down                 ? IBV_EVENT_PORT_ACTIVE
                                                         : IBV_EVENT_PORT_ERR;
  for (const auto& [handle, connection] : connections_) {
    if (connection.nic == &nic) send_event(connection.events, {.type = type});
  }
  return {};
}

Reply Network::apply(Handle /*from*/, const command::BreakRule& broken) {
  break_rule(broken.rule.data());
  return {};
}

Reply Network::apply(Handle /*from*/, const command::TakeBrokenRule& /*take*/) {
  if (broken_rules_.empty()) return {};
  const Reply reply{.text = to_text<sizeof Reply::text>(broken_rules_.front())};
  broken_rules_.pop_front();
  return reply;
}

void Network::add_nics(const std::string& description) {
  std::vector<Nic> nics = parse_nics(description, memory_.nic_count);
  if (memory_.nic_count != 0 && nics[0].profile.instant != instant_)
    throw std::invalid_argument{"an instant NIC cannot be beside one of another profile"};
  for (Nic& nic : nics) {
    if (nic.sysfs[0] == '\0' && !folder_.empty()) {
      nic.sysfs = to_text<sizeof nic.sysfs>(
          make_sysfs_folder(folder_ + "/" + std::to_string(nic.index), nic).string());
    }
    memory_.nics.at(nic.index) = nic;
    ++memory_.nic_count;
  }
}

Handle Network::new_handle() {
  // A key and a queue pair's number have 24 bits for it.
  if (last_handle_ == 0xffffff) throw std::bad_alloc{};
  return ++last_handle_;
}

template <class Slot>
Ring<Slot>* Network::allocate_ring(std::size_t capacity, std::size_t extra_bytes) {
  const Ring<Slot> shape{capacity, std::bit_ceil(capacity) - 1, sizeof(Slot) + (extra_bytes + 7) / 8 * 8};
  const std::size_t size = bytes_in(shape);
  std::size_t offset = used_bytes_;
  if (const auto found = free_rings_.find(size); found != free_rings_.end()) {
    offset = found->second;
    free_rings_.erase(found);
  } else {
    if (size > SharedMemory::size - used_bytes_) throw std::bad_alloc{};
    used_bytes_ += size;
  }
  return new (memory_.at<std::byte>(offset)) Ring<Slot>{shape.capacity, shape.mask, shape.stride};
}

template <class Slot>
void Network::free_ring(Ring<Slot>* ring) {
  free_rings_.emplace(bytes_in(*ring), offset_of(ring));
}

std::size_t Network::offset_of(const void* ring) const {
  return static_cast<std::size_t>(static_cast<const std::byte*>(ring) - memory_.at<std::byte>(0));
}

void Network::destroy_queue_pair(Handle handle) {
  QueuePair& qp = queue_pairs_.at(handle);
  land_writes_to(qp);
  std::erase(scheduled_, &qp);
  free_ring(qp.sends);
  free_ring(qp.receives);
  queue_pairs_.erase(handle);
}

Reply Network::refuse(int error, const std::string& rule) {
  break_rule(rule);
  return {.error = error};
}

void Network::break_rule(const std::string& rule) {
  static_cast<void>(std::fprintf(stderr, "soft_verbs: %s\n", rule.c_str()));
  // No other process would see the list.
  if (instant_) std::abort();
  broken_rules_.push_back(rule);
}

void Network::send_event(Handle connection, Event event) {
  waiting_events_.emplace_back(connection, event);
  send_waiting_events();
}

void Network::send_waiting_events() {
  std::erase_if(waiting_events_, [&](const std::pair<Handle, Event>& waiting) {
    const auto found = connections_.find(waiting.first);
    return found == connections_.end() ||
           ::send(found->second.socket, &waiting.second, sizeof(Event), MSG_DONTWAIT | MSG_NOSIGNAL) >= 0 ||
           errno != EAGAIN;
  });
}

}  // namespace soft_verbs
