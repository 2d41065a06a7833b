// How the network checks keys, and reaches the memory of processes.
#include <algorithm>
#include <cerrno>
#include <cstring>

#include "verbs/network/network.hpp"

namespace soft_verbs {

// Gives the range's address in the process, if the key allows the queue pair that access to it.
std::optional<std::uint64_t> Network::translate(const QueuePair& qp, std::uint32_t key, std::uint64_t iova,
                                                std::uint64_t size, unsigned access) {
  const auto found = keys_.find(handle_of_key(key));
  if (found == keys_.end()) return std::nullopt;
  const Key& entry = found->second;
  const bool remote = (access & (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)) != 0;
  const bool usable = entry.kind == Key::Kind::region ||
                      (entry.kind == Key::Kind::bound_window && remote && entry.queue_pair == qp.handle);
  const bool inside = iova >= entry.iova && size <= entry.size && iova - entry.iova <= entry.size - size;
  if (!usable || !inside || entry.value != key || entry.domain != qp.domain ||
      (entry.access & access) != access)
    return std::nullopt;
  return entry.address + (iova - entry.iova);
}

// Moves a part of a request's own bytes. Gives false if a key refuses it.
bool Network::move_local(Direction direction, const QueuePair& qp, WorkRequest& request, std::uint64_t offset,
                         std::span<std::byte> bytes) {
  if ((request.flags & IBV_SEND_INLINE) != 0) {
    std::copy_n(request.inline_bytes() + offset, bytes.size(), bytes.data());
    return true;
  }
  const unsigned access = direction == Direction::to_process ? IBV_ACCESS_LOCAL_WRITE : 0;
  ranges_.clear();
  std::uint64_t left = bytes.size();
  for (const ibv_sge& entry : request.entries()) {
    const std::uint64_t skipped = std::min<std::uint64_t>(offset, entry.length);
    const std::uint64_t size = std::min(left, entry.length - skipped);
    offset -= skipped;
    left -= size;
    if (size == 0) continue;
    const auto address = translate(qp, entry.lkey, entry.addr + skipped, size, access);
    if (!address) return false;
    ranges_.push_back({reinterpret_cast<void*>(*address), size});
  }
  return move(direction, qp.process, ranges_, bytes);
}

bool Network::move(Direction direction, pid_t process, std::uint64_t address, std::span<std::byte> bytes) {
  const iovec range{reinterpret_cast<void*>(address), bytes.size()};
  return move(direction, process, {&range, 1}, bytes);
}

// Gives false if the process has died.
bool Network::move(Direction direction, pid_t process, std::span<const iovec> ranges,
                   std::span<std::byte> bytes) {
  if (bytes.empty()) return true;
  if (instant_) {
    std::byte* next = bytes.data();
    for (const iovec& range : ranges) {
      if (direction == Direction::to_process) {
        std::memcpy(range.iov_base, next, range.iov_len);
      } else {
        std::memcpy(next, range.iov_base, range.iov_len);
      }
      next += range.iov_len;
    }
    return true;
  }
  const iovec own{bytes.data(), bytes.size()};
  const auto call = direction == Direction::to_process ? &::process_vm_writev : &::process_vm_readv;
  const ssize_t moved = call(process, &own, 1, ranges.data(), ranges.size(), 0);
  if (moved == static_cast<ssize_t>(bytes.size())) return true;
  if (moved >= 0 || errno == EFAULT) {
    break_rule("memory was unmapped or protected while the NIC had work on it");
  } else if (errno == ESRCH) {
    dead_process_ = process;
  } else {
    break_rule("this machine does not let the NICs reach a process: " +
               std::generic_category().message(errno));
  }
  return false;
}

std::span<std::byte> Network::buffer(std::size_t size) {
  if (buffer_.size() < size) buffer_.resize(size);
  return {buffer_.data(), size};
}

void Network::land_writes_to(const QueuePair& target) {
  land_writes([&](const LateWrite& late) { return late.target == target.handle; });
}

}  // namespace soft_verbs
