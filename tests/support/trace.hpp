// Reads a trace back with a JSON parser of another's making.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace test {

// A span or an instant, with the arguments of both its ends.
struct TraceSpan {
  // The names of the spans directly inside, with commas between.
  [[nodiscard]] std::string phases() const;
  // The spans and instants of this name, at any depth inside, in the order that they began.
  [[nodiscard]] std::vector<TraceSpan> find(std::string_view wanted) const;
  // Empty if there is no such argument.
  [[nodiscard]] std::string arg(const std::string& key) const;

  std::string name;
  int process = 0;
  bool is_instant = false;
  bool has_ended = false;
  std::map<std::string, std::string> args;
  std::vector<TraceSpan> inside;
};

// Gives a span that holds all the outermost ones. Throws unless the file is JSON, and its spans nest.
TraceSpan read_trace(const std::string& path);

// A path in a fresh directory, which goes with this object.
class ScratchFile {
 public:
  ScratchFile();
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;
  ~ScratchFile();

  [[nodiscard]] std::string path() const { return directory_ + "/trace.json"; }

 private:
  std::string directory_;
};

}  // namespace test
