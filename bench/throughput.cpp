// Rate: the connecting end keeps a window of sends in flight, and the listening end counts what arrives.
#include "common/tool.hpp"

namespace bench {
namespace {

class Throughput final : public Tool {
 public:
  Identity identity() const override {
    return {"throughput", "Measures the rate of a one-way stream, as counted at the receiver.", "8,64K,1M",
            true};
  }

  void lead(Traffic& traffic, Seconds duration) override { traffic.out.stream(duration); }
  void follow(Traffic& traffic) override { longest_stall_ = traffic.in.drain(); }
  void tell(Link& link) override { link.send(longest_stall_); }

  std::vector<Figure> figures(Link& link, const Outcome& outcome) override {
    const Usage& receiver = outcome.listener;
    const auto messages = static_cast<double>(receiver.messages_received);
    const double gigabytes = messages * static_cast<double>(outcome.size) / 1e9;
    return {{"gbit_per_s", "Gbit/s", gigabytes * 8 / receiver.seconds, 3},
            {"messages_per_s", "messages/s", messages / receiver.seconds, 0},
            {"max_stall_ms", "max stall ms", link.receive<Seconds>().count() * 1e3, 2},
            {"sender_cpu_s_per_gb", "send CPU s/GB", outcome.connector.cpu_seconds / gigabytes, 3},
            {"receiver_cpu_s_per_gb", "recv CPU s/GB", receiver.cpu_seconds / gigabytes, 3}};
  }

 private:
  Seconds longest_stall_{};
};

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  bench::Throughput tool;
  return bench::run_tool(tool, argc, argv);
}
