// The frames of IPC, against a played peer that is mistaken or of an earlier release.
#include "cuda/harness/cases.hpp"
#include "support/catch.hpp"
#include "support/haunted.hpp"

namespace test {
namespace {

using LocalHaunted = HauntedOn<fuzz::Stage<fuzz::LocalPuppet>>;

TEST_CASE("a peer that shares no memory loses its channel for an offer of IPC") {
  check_with_driver([] {
    Haunted haunted;
    hr::Buffer destination = haunted.stage.node.allocate(300, gpu);
    const hr::Request receive = haunted.channel.recv(tag, destination);
    haunted.say(FrameType::announce, 1, fuzz::wire_text(hr::detail::Announcement{tag.value, 300}));
    haunted.say(FrameType::ipc_offer, 1, fuzz::wire_text(hr::detail::IpcOffer{}));
    EXPECT_CODE(haunted.await_end().error, hr::Errc::protocol_violation);
  });
}

TEST_CASE("a malformed list of IPC costs its channel, and one of unknown allocations is only refused") {
  using fuzz::wire_text;
  using hr::detail::IpcRange;
  struct Row {
    FrameType type;
    std::uint64_t transfer;
    std::string body;
    bool valid = false;
  };
  const std::string allocation = wire_text(hr::detail::IpcAllocation{});
  const std::vector<Row> rows{
      {FrameType::ipc_allocation, 1, allocation, true},
      {FrameType::ipc_allocation, 1, allocation.substr(1)},
      {FrameType::ipc_allocation, 3, allocation},
      {FrameType::ipc_ranges, 1, wire_text(IpcRange{7, 0, 100}) + wire_text(IpcRange{8, 0, 200}), true},
      {FrameType::ipc_ranges, 1, ""},
      {FrameType::ipc_ranges, 1, wire_text(IpcRange{7, 0, 300}).substr(1)},
      {FrameType::ipc_ranges, 1, wire_text(IpcRange{7, 0, 0})},
      {FrameType::ipc_ranges, 1, wire_text(IpcRange{7, 0, 100}) + wire_text(IpcRange{7, 0, 201})},
      {FrameType::ipc_ranges, 1,
       wire_text(IpcRange{7, 0, 100}) + wire_text(IpcRange{7, 0, ~std::uint64_t{0}})},
      {FrameType::ipc_ranges, 3, wire_text(IpcRange{7, 0, 300})}};
  const std::size_t index = GENERATE_COPY(range(std::size_t{0}, rows.size()));
  CAPTURE(index);
  check_with_driver([&] {
    const Row& row = rows[index];
    LocalHaunted haunted{false, ",+ipc_lists"};
    hr::Buffer destination = haunted.stage.node.allocate(300, gpu);
    const hr::Request receive = haunted.channel.recv(tag, destination);
    haunted.say(FrameType::announce, 1, wire_text(hr::detail::Announcement{tag.value, 300}));
    haunted.say(row.type, row.transfer, row.body);
    if (row.valid) {
      EXPECT(haunted.channel.stats().state == hr::ChannelState::open);
    } else {
      EXPECT_CODE(haunted.await_end().error, hr::Errc::protocol_violation);
    }
    EXPECT(all_zero(destination));
  });
}

// A played peer that receives onto a GPU, and records what it is sent.
struct IpcReceiver {
  explicit IpcReceiver(std::string features) : haunted{false, std::move(features)} {}

  // Grants the send that has been posted.
  void grant_to_device() {
    fuzz::PuppetRail::on_posted = [this](hr::detail::FrameHeader head, hr::detail::ConstBytes body) {
      posted[type_of(head)] = head.word;
      if (type_of(head) == FrameType::ipc_allocation)
        lasting.push_back(hr::detail::load<hr::detail::IpcAllocation>(body.data()).lasting);
    };
    haunted.stage.poll();
    hr::detail::FrameHeader grant = frame_header(FrameType::grant, posted.at(FrameType::announce));
    grant.control |= hr::detail::device_flag;
    haunted.say(grant);
    fuzz::PuppetRail::on_posted = nullptr;
  }

  LocalHaunted haunted;
  std::map<FrameType, std::uint64_t> posted;  // the word of the latest frame of each type
  std::vector<std::uint64_t> lasting;         // of each allocation that was described
};

TEST_CASE("a peer of a release without lists of IPC is offered single buffers, and gets lists as chunks") {
  const bool earlier = GENERATE(false, true);
  const bool as_list = GENERATE(false, true);
  CAPTURE(earlier, as_list);
  check_with_driver([&] {
    IpcReceiver peer{earlier ? "" : ",+ipc_lists"};
    const hr::Buffer first = peer.haunted.stage.node.allocate(large, gpu);
    const hr::Buffer second = peer.haunted.stage.node.allocate(as_list ? large : 0, gpu);
    const hr::Request send = peer.haunted.channel.send(tag, {first.slice(0), second.slice(0)});
    peer.grant_to_device();

    EXPECT(peer.posted.contains(FrameType::ipc_offer) == !as_list);
    EXPECT(peer.posted.contains(FrameType::ipc_allocation) == (as_list && !earlier));
    EXPECT(peer.posted.contains(FrameType::ipc_ranges) == (as_list && !earlier));
    const std::string reason = fallback_about(peer.haunted.channel.stats(), "cuda ipc").value_or("");
    EXPECT(contains(reason, "upgrade") == (as_list && earlier));
  });
}

TEST_CASE("adopted memory in a list of IPC is named for one offer only") {
  check_with_driver([] {
    const DeviceMemory block{2 * large};
    IpcReceiver peer{",+ipc_lists"};
    const hr::Buffer adopted = peer.haunted.stage.node.adopt(block.span(), gpu);
    const hr::Buffer own = peer.haunted.stage.node.allocate(large, gpu);
    const hr::Request send = peer.haunted.channel.send(tag, {adopted.slice(0), own.slice(0)});
    peer.grant_to_device();

    EXPECT(peer.lasting.size() == 2 && peer.lasting[0] != peer.lasting[1]);
    EXPECT(!peer.posted.contains(FrameType::ipc_forget));
  });
}

}  // namespace
}  // namespace test
