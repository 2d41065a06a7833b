#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "headrace/channel/impl/failure_detector.hpp"
#include "headrace/channel/protocol/cuda_ipc.hpp"
#include "headrace/channel/protocol/direct_grants.hpp"
#include "headrace/channel/protocol/receiver.hpp"
#include "headrace/channel/protocol/windows.hpp"
#include "headrace/channel/rails/pacer.hpp"
#include "headrace/channel/rails/rail_monitor.hpp"

namespace headrace::detail {

/// Holds a channel's components, wired to each other. `ChannelImpl` owns this, and drives the components for
/// the user. Each `RailSink` refers to it, and drives them for the peer.
struct ChannelParts {
  ChannelParts(NodeImpl& of_node, ChannelImpl& owner, Role own_role, std::string peer_name,
               Callback<> transmit, Callback<> control)
      : node{of_node},
        role{own_role},
        peer{std::move(peer_name)},
        tasks{node, transmit, control},
        windows{node, owner, rails, transfers, peer} {}

  ChannelParts(const ChannelParts&) = delete;
  ChannelParts& operator=(const ChannelParts&) = delete;

  NodeImpl& node;
  const Role role;
  /// This names the peer in errors, stats and the trace.
  const std::string peer;
  ChannelTasks tasks;
  Shutdown shutdown{tasks.trace()};
  GpuAccess gpu{tasks};
  RailSet rails{{node, tasks, gpu, Callback<const Chunk&>::to<&ChannelParts::on_chunk_sent>(this),
                 Callback<const Chunk&>::to<&ChannelParts::on_chunk_uploaded>(this)}};
  Transfers transfers{node, tasks, rails, gpu, role, Callback<Op&>::to<&ChannelParts::on_notice_due>(this)};
  Pacer pacer{node, rails};
  DirectTransfers direct{
      node, tasks, rails, transfers, gpu, pacer, Callback<Op&>::to<&ChannelParts::on_handed_back>(this)};
  DirectGrants grants{node, rails, pacer, gpu};
  Sender sender{node, tasks, rails, transfers, gpu, direct, grants};
  Receiver receiver{node, tasks, rails, transfers};
  Windows windows;

  // The rest refer to the node's poller. They go when the channel ends, since a handle may outlive its node.
  std::optional<RailMonitor> monitor{std::in_place, node, tasks, rails};
  std::optional<ControlPlane> control_plane;
  std::optional<FailureDetector> failures;
  /// It is null until a transfer first needs it.
  std::unique_ptr<CudaIpc> ipc;

  CudaIpc& require_ipc() {
    if (!ipc)
      ipc = std::make_unique<CudaIpc>(node, tasks, rails, transfers, gpu, control_plane->peers_terms());
    if (shutdown.has_begun()) ipc->stop_caching();
    return *ipc;
  }

 private:
  void on_chunk_sent(const Chunk& chunk) {
    pacer.on_sent(chunk.length);
    transfers.on_sent(*chunk.op, chunk.length);
  }

  void on_notice_due(Op& op) { sender.send_notice(op); }

  void on_handed_back(Op& op) { sender.resubmit(op); }

  void on_chunk_uploaded(const Chunk& chunk) { transfers.on_placed(*chunk.op, chunk.length); }
};

}  // namespace headrace::detail
