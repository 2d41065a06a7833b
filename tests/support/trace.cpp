#include "support/trace.hpp"

// Without this, Boost 1.74 warns of its own use of the global placeholders.
#define BOOST_BIND_GLOBAL_PLACEHOLDERS
#include <boost/property_tree/json_parser.hpp>
#include <cstdlib>
#include <filesystem>

#include "support/expect.hpp"

namespace test {

std::string TraceSpan::phases() const {
  std::string names;
  for (const TraceSpan& span : inside) {
    if (!span.is_instant) names += (names.empty() ? "" : ", ") + span.name;
  }
  return names;
}

std::vector<TraceSpan> TraceSpan::find(std::string_view wanted) const {
  std::vector<TraceSpan> found;
  for (const TraceSpan& span : inside) {
    if (span.name == wanted) found.push_back(span);
    for (TraceSpan& deeper : span.find(wanted)) found.push_back(std::move(deeper));
  }
  return found;
}

std::string TraceSpan::arg(const std::string& key) const {
  const auto found = args.find(key);
  return found != args.end() ? found->second : "";
}

TraceSpan read_trace(const std::string& path) {
  boost::property_tree::ptree events;
  boost::property_tree::read_json(path, events);
  TraceSpan root;
  // For each row, the indices that lead from the root to its innermost open span.
  std::map<std::string, std::vector<std::size_t>> open;
  for (const auto& item : events) {
    const boost::property_tree::ptree& event = item.second;
    const auto phase = event.get<std::string>("ph");
    const auto name = event.get<std::string>("name");
    const int process = event.get<int>("pid");
    const bool on_track = phase == "b" || phase == "e" || phase == "n";
    const std::string row = on_track ? "track " + event.get<std::string>("id2.local") : event.get("tid", "");
    std::vector<std::size_t>& indices = open[std::to_string(process) + " " + row];
    TraceSpan* span = &root;
    for (const std::size_t index : indices) span = &span->inside[index];

    if (phase == "e" || phase == "E") {
      EXPECT(!indices.empty() && span->name == name);
      span->has_ended = true;
      indices.pop_back();
    } else {
      const bool begins = phase == "b" || phase == "B";
      if (begins) indices.push_back(span->inside.size());
      span = &span->inside.emplace_back();
      span->name = name;
      span->process = process;
      span->is_instant = !begins;
    }
    EXPECT(phase == "M" || event.get<double>("ts") > 0);
    for (const auto& [key, value] : event.get_child("args")) span->args[key] = value.data();
  }
  return root;
}

ScratchFile::ScratchFile()
    : directory_{(std::filesystem::temp_directory_path() / "headrace-XXXXXX").string()} {
  EXPECT(::mkdtemp(directory_.data()) != nullptr);
}

ScratchFile::~ScratchFile() {
  std::error_code ignored;
  std::filesystem::remove_all(directory_, ignored);
}

}  // namespace test
