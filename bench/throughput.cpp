// Rate: the connecting end keeps a window of sends, writes or reads in flight.
#include <algorithm>

#include "common/tool.hpp"

namespace bench {
namespace {

class Throughput final : public Tool {
 public:
  Identity identity() const override {
    return {.name = "throughput",
            .summary = "Measures the rate of a one-way stream, counting the messages that have arrived.",
            .default_sizes = "8,64K,1M",
            .has_stream_flags = true};
  }

  void tell(Link& link, const Traffic& traffic) override { link.send_value(traffic.longest_stall()); }

  std::vector<Figure> figures(Link& link, const Traffic& traffic, const Outcome& outcome) override {
    const bool reads = outcome.operation == Operation::read;
    const Usage& sender = reads ? outcome.listener : outcome.connector;
    const Usage& receiver = reads ? outcome.connector : outcome.listener;
    const Usage& counter = outcome.operation == Operation::send ? outcome.listener : outcome.connector;
    const Seconds stall = std::max(traffic.longest_stall(), link.receive_value<Seconds>());
    const auto messages = static_cast<double>(counter.arrivals);
    const double gigabytes = messages * static_cast<double>(outcome.size) / 1e9;
    return {{"gbit_per_s", "Gbit/s", gigabytes * 8 / counter.seconds, 3},
            {"messages_per_s", "messages/s", messages / counter.seconds, 0},
            {"max_stall_ms", "max stall ms", stall.count() * 1e3, 2},
            {"sender_cpu_s_per_gb", "send CPU s/GB", sender.cpu_seconds / gigabytes, 3},
            {"receiver_cpu_s_per_gb", "recv CPU s/GB", receiver.cpu_seconds / gigabytes, 3}};
  }
};

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  bench::Throughput tool;
  return bench::run_tool(tool, argc, argv);
}
