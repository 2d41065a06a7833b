#include "report.hpp"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <iostream>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "text.hpp"

namespace bench {
namespace {

void print(const std::string& text) {
  if (!(std::cout << text << std::flush)) throw std::runtime_error("cannot write to standard output");
}

const char* state_text(hr::RailState state) {
  switch (state) {
    case hr::RailState::active: return "active";
    case hr::RailState::standby: return "standby";
    case hr::RailState::probing: return "probing";
    default: return "down";
  }
}

const char* route_text(hr::GpuRoute route) {
  switch (route) {
    case hr::GpuRoute::dma_buf: return "dma_buf";
    case hr::GpuRoute::peer_memory: return "peer_memory";
    case hr::GpuRoute::ipc: return "ipc";
    default: return "staged";
  }
}

const char* end_text(const RouteShare& share) { return share.at_listener ? "listener" : "connector"; }

std::string reason_text(const RouteShare& share) {
  return plain_text({share.reason.begin(), std::ranges::find(share.reason, '\0')});
}

std::string json_fields(const RailShare& rail) {
  std::ostringstream out;
  out << R"("transport": )" << json_string(rail.transport) << R"(, "address": )" << json_string(rail.address)
      << R"(, "bytes": )" << rail.bytes << R"(, "state": )" << json_string(state_text(rail.state))
      << R"(, "failovers": )" << rail.failovers << R"(, "connections": )" << rail.connections;
  return out.str();
}

std::string json_line(const Settings& settings, const Row& row) {
  std::ostringstream out;
  out << std::setprecision(9) << std::boolalpha;
  out << R"({"transport": )" << json_string(settings.transport) << R"(, "size": )" << row.size;
  out << R"(, "op": )" << json_string(operation_names.at(static_cast<std::size_t>(settings.shape.operation)))
      << R"(, "piece": )" << settings.shape.piece << R"(, "direct": )" << (settings.shape.direct != 0)
      << R"(, "threads": )" << settings.threads;
  for (const Figure& figure : row.figures) {
    out << ", " << json_string(figure.key) << ": ";
    // A cost per byte has no value for empty messages.
    if (std::isfinite(figure.value)) {
      out << figure.value;
    } else {
      out << "null";
    }
  }
  out << R"(, "messages": )" << row.messages << R"(, "verified": )" << settings.verify;
  out << R"(, "bytes_copied": )" << row.bytes_copied << R"(, "rails": [)";
  const char* separator = "";
  for (const RailShare& rail : row.rails) {
    out << separator << '{' << json_fields(rail) << R"(, "detail": )" << json_string(rail.detail) << '}';
    separator = ", ";
  }
  out << R"(], "gpu_routes": [)";
  separator = "";
  for (const RouteShare& share : row.gpu_routes) {
    out << separator << R"({"end": )" << json_string(end_text(share)) << R"(, "route": )"
        << json_string(route_text(share.route)) << R"(, "reason": )" << json_string(reason_text(share))
        << R"(, "bytes": )" << share.bytes << '}';
    separator = ", ";
  }
  out << R"(], "fallbacks": [)";
  separator = "";
  for (const auto& [what, reason] : row.fallbacks) {
    out << separator << R"({"what": )" << json_string(what) << R"(, "reason": )" << json_string(reason)
        << '}';
    separator = ", ";
  }
  out << "]}\n";
  return out.str();
}

std::string size_text(std::size_t size) {
  const char* unit = "B";
  for (const char* larger : {"KiB", "MiB", "GiB"}) {
    if (size == 0 || size % 1024 != 0) break;
    size /= 1024;
    unit = larger;
  }
  return std::to_string(size) + ' ' + unit;
}

std::string number_text(double value, int decimals) {
  if (!std::isfinite(value)) return "-";
  std::ostringstream out;
  out << std::fixed << std::setprecision(decimals) << value;
  return out.str();
}

std::string health_text(const RailShare& rail) {
  return std::string{state_text(rail.state)} + ", " + std::to_string(rail.failovers) +
         (rail.failovers == 1 ? " failover" : " failovers");
}

double gbit_per_s(const RailShare& rail, const Interval& interval) {
  return static_cast<double>(rail.bytes) * 8e-9 / interval.length_s;
}

std::string json_line(const Interval& interval) {
  std::ostringstream out;
  out << std::fixed << std::setprecision(6);
  out << R"({"size": )" << interval.size << R"(, "elapsed_s": )" << interval.elapsed_s
      << R"(, "interval_s": )" << interval.length_s << R"(, "monotonic_s": )" << interval.monotonic_s
      << R"(, "rails": [)";
  const char* separator = "";
  for (const RailShare& rail : interval.rails) {
    out << separator << '{' << json_fields(rail) << R"(, "gbit_per_s": )" << gbit_per_s(rail, interval)
        << '}';
    separator = ", ";
  }
  out << "]}\n";
  return out.str();
}

std::string text_line(const Interval& interval) {
  std::ostringstream out;
  out << std::setw(7) << number_text(interval.elapsed_s, 2) << " s";
  for (const RailShare& rail : interval.rails) {
    out << " | " << rail.transport << ' ' << rail.address << ' ' << std::setw(6)
        << number_text(gbit_per_s(rail, interval), 2) << " Gbit/s, " << health_text(rail);
  }
  out << '\n';
  return out.str();
}

struct TableLines {
  std::string headings;
  std::string cells;

  void add(const std::string& heading, const std::string& cell) {
    const std::size_t width = std::max<std::size_t>(heading.size(), 9);
    const auto aligned = [&](const std::string& text) {
      return std::string(2 + width - std::min(width, text.size()), ' ') + text;
    };
    headings += aligned(heading);
    cells += aligned(cell);
  }
};

}  // namespace

void Report::add(const Row& row) {
  if (settings_->json) {
    print(json_line(*settings_, row));
    return;
  }

  TableLines lines;
  lines.add("size", size_text(row.size));
  for (const Figure& figure : row.figures)
    lines.add(figure.heading, number_text(figure.value, figure.decimals));
  const auto payload = static_cast<double>(row.messages * row.size);
  lines.add("copies/byte", number_text(static_cast<double>(row.bytes_copied) / payload, 2));
  if (settings_->verify) lines.add("verified", "yes");
  if (!headed_) print(lines.headings + '\n');
  headed_ = true;
  print(lines.cells + '\n');

  for (auto& [name, total] : rails_) total.connections = 0;
  // The rails of an engine's threads have one name, and are added up.
  for (const RailShare& rail : row.rails) {
    const std::string detail = rail.detail.empty() ? "" : " (" + rail.detail + ")";
    RailShare& total = rails_[rail.transport + ' ' + rail.address + detail];
    const RailShare earlier = std::exchange(total, rail);
    total.bytes += earlier.bytes;
    total.connections += earlier.connections;
  }
  for (const RouteShare& share : row.gpu_routes) {
    const std::string name =
        std::string{end_text(share)} + ": " + route_text(share.route) + " (" + reason_text(share) + ")";
    route_bytes_[name] += share.bytes;
  }
  fallbacks_.insert(row.fallbacks.begin(), row.fallbacks.end());
}

void Report::finish() const {
  if (settings_->json) return;
  std::ostringstream out;
  out << '\n';
  for (const auto& [name, rail] : rails_) {
    out << "rail " << name << ": " << number_text(static_cast<double>(rail.bytes) / 1e6, 1) << " MB"
        << (rail.connections > 1 ? " on " + std::to_string(rail.connections) + " connections" : "")
        << (rails_.size() > 1 ? ", " + health_text(rail) : "") << '\n';
  }
  for (const auto& [name, bytes] : route_bytes_)
    out << "GPU route at the " << name << ": " << number_text(static_cast<double>(bytes) / 1e6, 1) << " MB\n";
  for (const auto& [what, reason] : fallbacks_) out << "not in use: " << what << ": " << reason << '\n';
  print(out.str());
}

void print_progress(const Settings& settings, const Interval& interval) {
  std::cerr << (settings.json ? json_line(interval) : text_line(interval));
}

void print_listening(const Settings& settings, const std::string& address) {
  print(settings.json ? R"({"listening": )" + json_string(address) + "}\n"
                      : "listening on " + address + '\n');
}

}  // namespace bench
